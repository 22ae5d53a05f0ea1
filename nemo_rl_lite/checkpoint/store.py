"""A folder of checkpoints. Each gets its name only when it is whole, and older ones are removed only after that."""

import hashlib
import itertools
import json
import math
import re
import shutil
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl_lite.checkpoint.tensors import checksums_of, file_name
from nemo_rl_lite.config.schema import CheckpointingConfig
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.files import publish_folder, remove_folder
from nemo_rl_lite.utils.terminal import say

FORMAT = 1
STATE, CHECKSUMS = "state.json", "SHA256SUMS"

Hasher = Callable[[list[Path]], list[str | OSError]]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: dict[str, Any]

    @property
    def step(self) -> int:
        return self.state["step"]

    @property
    def tensor_files(self) -> list[Path]:
        return [self.path / file_name(rank) for rank in range(self.state["ranks"])]


class _Damaged(Exception):
    pass


def check_format(record: dict[str, Any], path: Path) -> None:
    if record["format"] > FORMAT:
        raise InputError(f"{path} has format {record['format']}, and this version reads up to {FORMAT}; upgrade it")


def _verify(path: Path, files: list[Path], hasher: Hasher) -> None:
    lines = (path / CHECKSUMS).read_text(errors="replace")
    listed = {name: checksum for checksum, name in re.findall(r"(\w+)  (\S+)", lines)}
    for file, checksum in zip(files, hasher(files), strict=True):
        if isinstance(checksum, OSError):
            raise _Damaged(f"{file.name}: {checksum.strerror}")
        if checksum != listed.get(file.name):
            raise _Damaged(f"{file.name} does not match {CHECKSUMS}")


def _verified(path: Path, hasher: Hasher | None) -> Checkpoint:
    try:
        _verify(path, [path / STATE], checksums_of)
        checkpoint = Checkpoint(path, json.loads((path / STATE).read_bytes()))
        check_format(checkpoint.state, path)
        size = sum(file.stat().st_size for file in checkpoint.tensor_files)
        if hasher:
            say(f"Verifying the {size / 2**30:.3g} GiB of {path}")
            _verify(path, checkpoint.tensor_files, hasher)
    except OSError as error:
        raise _Damaged(f"{Path(error.filename or path).name}: {error.strerror}") from None
    return checkpoint


class CheckpointStore:
    def __init__(self, folder: Path, config: CheckpointingConfig) -> None:
        self.folder, self._config = folder, config
        self._damaged: list[Path] = []

    def _newest_first(self) -> list[Path]:
        found = [path for path in self.folder.glob("step_*") if re.fullmatch(r"step_[0-9]+", path.name)]
        return sorted(found, key=lambda path: -int(path.name.removeprefix("step_")))

    def latest(self, hasher: Hasher | None = checksums_of) -> Checkpoint | None:
        """The newest that is whole. With no `hasher`, its tensor files need only be there. It changes nothing."""
        reported, self._damaged = self._damaged, []
        for path in self._newest_first():
            try:
                return _verified(path, hasher)
            except _Damaged as damage:
                if path not in reported:
                    say(f"Warning: the checkpoint {path} is damaged: {damage}")
                self._damaged.append(path)
        if self._damaged:
            raise InputError(f"every checkpoint in {self.folder} is damaged; restore one, or name another output_dir")
        return None

    def tidy(self) -> None:
        """Sets aside what `latest` found damaged, and removes what a kill left half written or half removed."""
        for path in self._damaged:
            names = (path.with_name(f"{path.name}.damaged{number or ''}") for number in itertools.count())
            say(f"The damaged checkpoint is kept as {path.rename(next(n for n in names if not n.exists())).name}")
        self._damaged = []
        for path in self.folder.glob("step_*"):
            if re.fullmatch(r"step_[0-9]+\.(removed|partial-\w+)", path.name):
                shutil.rmtree(path, ignore_errors=True)

    def new_partial(self, step: int) -> Path:
        """Its name is new each time, since the workers of a killed run may write on for a moment."""
        partial = self.folder / f"step_{step}.partial-{uuid.uuid4().hex[:8]}"
        partial.mkdir(parents=True)
        return partial

    def commit(self, partial: Path, state: dict[str, Any], checksums: list[str]) -> Path:
        """Takes each rank's checksum."""
        content = json.dumps({"format": FORMAT, "ranks": len(checksums), **state}).encode()
        (partial / STATE).write_bytes(content)
        listed = {file_name(rank): checksum for rank, checksum in enumerate(checksums)}
        listed[STATE] = hashlib.sha256(content).hexdigest()
        (partial / CHECKSUMS).write_text("".join(f"{checksum}  {name}\n" for name, checksum in listed.items()))
        publish_folder(partial, path := self.folder / f"step_{state['step']}")
        return path

    def _cost(self, path: Path) -> float:
        try:
            value = float(json.loads((path / STATE).read_bytes())["metrics"][self._config.metric_name])
        except (OSError, ValueError, KeyError, TypeError):  # such as one saved between two validations
            return math.inf
        return math.inf if math.isnan(value) else -value if self._config.prefers_higher else value

    def prune(self) -> None:
        """Keeps the best k and the latest. Of equals, the newer is the better."""
        paths = self._newest_first()
        ranked = sorted(paths, key=self._cost) if self._config.metric_name else paths
        for path in ranked[self._config.keep_top_k or len(paths) :]:
            if path != paths[0]:
                remove_folder(path)
