"""What a run writes into `output_dir`."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from nemo_rl_lite.errors import InputError

_OURS = ("config.yaml", "metrics.jsonl", "samples.jsonl", "model", "adapter", "model.partial")


def _as_yaml(settings: dict[str, Any]) -> str:
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


class _ConfigDumper(yaml.SafeDumper):
    """Writes text so that `--config` reads the same text back."""

    def represent_text(self, text: str) -> yaml.Node:
        escaped = re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", text)  # or it would be an interpolation
        looks_numeric = re.fullmatch(r"[-+.\d_eE]+", text)  # 1e5 is text to YAML 1.1, but a number to Hydra
        return self.represent_scalar("tag:yaml.org,2002:str", escaped, style="'" if looks_numeric else None)


_ConfigDumper.add_representer(str, _ConfigDumper.represent_text)


def config_as_yaml(settings: dict[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_ConfigDumper, sort_keys=False, allow_unicode=True)


def timestamped_folder(algorithm: str) -> Path:
    return Path("outputs", f"{algorithm}-{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}")


class RunFolder:
    """Checked when made, but written only from `begin` on, so that a run that cannot start leaves nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        if taken := [name for name in _OURS if os.path.lexists(self.path / name)]:
            raise InputError(f"output_dir: {path} already holds {taken[0]}, which is never overwritten; name another")
        existing = next(folder for folder in (self.path, *self.path.parents) if os.path.exists(folder))
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(f"output_dir: {existing} is not a folder that can be written to")

    def begin(self, settings: dict[str, Any]) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / "metrics.jsonl").touch(exist_ok=False)  # of two runs started at once, one stops here
            (self.path / "config.yaml").write_text(config_as_yaml(settings), encoding="utf-8")
        except OSError as error:
            raise InputError(f"output_dir: cannot create {error.filename}: {error.strerror}") from None

    def log(self, step: int, metrics: dict[str, float]) -> None:
        """JSON has no NaN or infinity, so those are written as null."""
        record = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._append("metrics.jsonl", step, [record])

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        self._append("samples.jsonl", step, samples)

    def _append(self, name: str, step: int, records: list[dict[str, Any]]) -> None:
        with open(self.path / name, "a", encoding="utf-8") as file:
            file.writelines(json.dumps({"step": step, **record}, allow_nan=False) + "\n" for record in records)

    @contextmanager
    def writing_model(self) -> Iterator[Path]:
        """Yields a folder that is renamed to model/ once it is whole. An adapter/ in it is moved up."""
        partial = self.path / "model.partial"
        partial.mkdir()
        yield partial
        if (partial / "adapter").exists():
            (partial / "adapter").rename(self.path / "adapter")
        partial.rename(self.path / "model")


def write_model_card(folder: Path, algorithm: str, data_hash: str, settings: dict[str, Any]) -> None:
    parent = settings["policy"]["model_name"]
    header = {"library_name": "transformers", "tags": [algorithm, "nemo-rl-lite"]}
    if not Path(parent).is_dir():  # the hub refuses a card whose base model is not one of its ids
        header["base_model"] = parent
    facts = _as_yaml({"parent": parent, "training_tokens_sha256": data_hash, "settings": settings})
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", facts))])  # longer than any in users' text
    body = f"# A model trained with {algorithm.upper()} by nemo_rl_lite\n\n{fence}yaml\n{facts}{fence}\n"
    (folder / "README.md").write_text(f"---\n{_as_yaml(header)}---\n\n{body}", encoding="utf-8")
