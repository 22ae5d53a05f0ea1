"""Commits, finds and prunes a run's checkpoints.

A checkpoint gets its name only when it is complete, and older ones are removed only after that.
"""

import hashlib
import json
import math
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nemo_rl_lite.checkpoint.tensors import checksums_of, file_name
from nemo_rl_lite.config.schema import CheckpointingConfig
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.files import partial_path, publish_folder, remove_folder
from nemo_rl_lite.utils.terminal import say, warn

FORMAT = 2
STATE = "state.json"
CHECKSUMS = "SHA256SUMS"
ALGORITHM_TENSORS = "algorithm.safetensors"

Hasher = Callable[[list[Path]], list[str | OSError]]  # like `checksums_of`; the workers' one shares the work


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: dict[str, Any]
    changes: dict[str, str] = field(default_factory=dict)  # in the run that resumes it, described, by their keys

    @property
    def step(self) -> int:
        return self.state["step"]

    @property
    def tensor_files(self) -> list[Path]:
        return [self.path / file_name(rank) for rank in range(self.state["ranks"])]

    @property
    def has_algorithm_tensors(self) -> bool:
        return self.state.get("has_algorithm_tensors", False)


class _Damaged(Exception):
    """A checkpoint's file is missing, unreadable or changed."""


def check_format(record: dict[str, Any], path: Path) -> None:
    """Refuses a run or a checkpoint that a later version wrote."""
    if record["format"] > FORMAT:
        raise InputError(f"{path} has format {record['format']}, and this version reads up to {FORMAT}; upgrade it")


def _verify(path: Path, files: list[Path], hasher: Hasher) -> None:
    """Compares files with the checksums that the checkpoint at `path` lists."""
    listing = (path / CHECKSUMS).read_text(errors="replace")
    expected = {name: checksum for checksum, name in re.findall(r"(\w+)  (\S+)", listing)}
    for file, checksum in zip(files, hasher(files), strict=True):
        if isinstance(checksum, OSError):
            raise _Damaged(f"{file.name}: {checksum.strerror}")
        if checksum != expected.get(file.name):
            raise _Damaged(f"{file.name} does not match {CHECKSUMS}")


def _open_verified(path: Path, hasher: Hasher | None) -> Checkpoint:
    try:
        _verify(path, [path / STATE], checksums_of)
        state = json.loads((path / STATE).read_bytes())
        check_format(state, path)
        checkpoint = Checkpoint(path, state)
        files = checkpoint.tensor_files + [path / ALGORITHM_TENSORS] * checkpoint.has_algorithm_tensors
        size = sum(file.stat().st_size for file in files)  # also finds a missing file
        if hasher:
            say(f"Verifying the {size / 2**30:.3g} GiB of {path}")
            _verify(path, files, hasher)
    except OSError as error:
        raise _Damaged(f"{Path(error.filename or path).name}: {error.strerror}") from None
    return checkpoint


def open_checkpoint(path: Path, hasher: Hasher | None = checksums_of) -> Checkpoint:
    try:
        return _open_verified(path, hasher)
    except _Damaged as damage:
        raise InputError(f"the checkpoint {path} is damaged: {damage}") from None


def _unused_damaged_path(path: Path) -> Path:
    candidate = path.with_name(f"{path.name}.damaged")
    number = 0
    while candidate.exists():
        number += 1
        candidate = path.with_name(f"{path.name}.damaged{number}")
    return candidate


class CheckpointStore:
    """A folder of checkpoints, each named step_N."""

    def __init__(self, folder: Path, config: CheckpointingConfig) -> None:
        self.folder = folder
        self._config = config
        self._damaged: list[Path] = []

    def _newest_first(self) -> list[Path]:
        paths = [path for path in self.folder.glob("step_*") if re.fullmatch(r"step_[0-9]+", path.name)]
        return sorted(paths, key=lambda path: int(path.name.removeprefix("step_")), reverse=True)

    def steps(self) -> list[int]:
        """Returns the steps that have a checkpoint, in order."""
        return [int(path.name.removeprefix("step_")) for path in reversed(self._newest_first())]

    def open(self, step: int, hasher: Hasher | None = checksums_of) -> Checkpoint:
        return open_checkpoint(self.folder / f"step_{step}", hasher)

    def latest(self, hasher: Hasher | None = checksums_of) -> Checkpoint | None:
        """Finds the newest intact checkpoint, and writes nothing. With no `hasher`, tensor files need only exist."""
        already_reported = self._damaged
        self._damaged = []
        for path in self._newest_first():
            try:
                return _open_verified(path, hasher)
            except _Damaged as damage:
                if path not in already_reported:
                    warn(f"the checkpoint {path} is damaged: {damage}")
                self._damaged.append(path)
        if self._damaged:
            raise InputError(f"every checkpoint in {self.folder} is damaged; restore one, or name another output_dir")
        return None

    def tidy(self) -> None:
        """Sets aside what `latest` found damaged, and removes what a kill left half written or half removed."""
        for path in self._damaged:
            kept = _unused_damaged_path(path)
            path.rename(kept)
            say(f"The damaged checkpoint is kept as {kept.name}")
        self._damaged = []
        for path in self.folder.glob("step_*"):
            if re.fullmatch(r"step_[0-9]+\.(removed|partial-\w+)", path.name):
                shutil.rmtree(path, ignore_errors=True)

    def new_partial(self, step: int) -> Path:
        """Creates a folder for the workers to write a step's tensors in."""
        # Unique, since the workers of a killed run may keep writing for a moment.
        partial = partial_path(self.folder / f"step_{step}", unique=True)
        partial.mkdir(parents=True)
        return partial

    def commit(self, partial: Path, state: dict[str, Any], checksums: list[str], algorithms: str | None = None) -> Path:
        """Adds the state and the checksums to a partial folder, and renames it to step_N.

        There is a checksum for each rank's file, and `algorithms` is that of the algorithm's tensors, if it has any.
        """
        header = {"format": FORMAT, "ranks": len(checksums), "has_algorithm_tensors": algorithms is not None}
        content = json.dumps(header | state).encode()
        (partial / STATE).write_bytes(content)

        by_name = {file_name(rank): checksum for rank, checksum in enumerate(checksums)}
        if algorithms:
            by_name[ALGORITHM_TENSORS] = algorithms
        by_name[STATE] = hashlib.sha256(content).hexdigest()
        lines = [f"{checksum}  {name}\n" for name, checksum in by_name.items()]
        (partial / CHECKSUMS).write_text("".join(lines))

        path = self.folder / f"step_{state['step']}"
        publish_folder(partial, path)
        return path

    def _cost(self, path: Path) -> float:
        """Ranks a checkpoint by its metric: lower is better, and one without the metric is last."""
        try:
            return self._config.cost(json.loads((path / STATE).read_bytes())["metrics"])
        except (OSError, ValueError, KeyError, TypeError):
            return math.inf

    def prune(self) -> None:
        """Removes all checkpoints but the best `keep_top_k` and the latest. In a tie, the newer one stays."""
        if not self._config.keep_top_k:
            return
        newest_first = self._newest_first()
        best_first = sorted(newest_first, key=self._cost) if self._config.metric_name else newest_first
        for path in best_first[self._config.keep_top_k :]:
            if path != newest_first[0]:
                remove_folder(path)
