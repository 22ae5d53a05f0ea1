"""What a run writes into `output_dir`."""

import json
import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from nemo_rl_lite.durable import publish_folder, remove_folder, sync, write_whole
from nemo_rl_lite.errors import InputError, RunError, summarize

RECORD = "run.json"
_LOGS = ("metrics.jsonl", "samples.jsonl")
_OURS = ("config.yaml", *_LOGS, "model", "adapter", "model.partial")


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
        if not self.record() and (taken := [name for name in _OURS if os.path.lexists(self.path / name)]):
            raise InputError(
                f"output_dir: {path} already holds {taken[0]}, which is never overwritten, and no {RECORD} "
                "to resume by; name another"
            )
        existing = next(folder for folder in (self.path, *self.path.parents) if os.path.exists(folder))
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(f"output_dir: {existing} is not a folder that can be written to")

    def record(self) -> dict[str, Any]:
        """What run this is and how far it got, or nothing for a new folder."""
        if not os.path.lexists(path := self.path / RECORD):
            return {}
        try:
            record = json.loads(path.read_bytes())
            if not isinstance(record["format"], int) or not {"id", "identity", "settings"} <= record.keys():
                raise ValueError("it lacks some fields")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"output_dir: {path} is not the record of a run: {summarize(error)}") from None
        return record

    def note(self, **facts: Any) -> None:
        with self._writing():
            write_whole(self.path / RECORD, json.dumps(self.record() | facts, indent=1).encode())

    def begin(self, record: dict[str, Any], after_step: int) -> None:
        """Drops what was logged after the step that the run goes on from, since it will be logged again."""
        self.note(**record)
        with self._writing():
            write_whole(self.path / "config.yaml", config_as_yaml(record["settings"]).encode())
            (self.path / _LOGS[0]).touch()
            for name in _LOGS:
                if (self.path / name).exists():
                    kept = [end for entry, end in self._entries(name) if after_step and entry["step"] <= after_step]
                    os.truncate(self.path / name, max(kept, default=0))

    def _entries(self, name: str) -> Iterator[tuple[dict[str, Any], int]]:
        """Each with the offset of its end. A line that a kill cut short is none."""
        with open(self.path / name, "rb") as file:
            for line in iter(file.readline, b""):
                with suppress(ValueError):
                    if line.endswith(b"\n") and isinstance(entry := json.loads(line), dict) and "step" in entry:
                        yield entry, file.tell()

    def history(self) -> dict[int, dict[str, float]]:
        return {
            entry["step"]: {key: math.nan if value is None else value for key, value in entry.items() if key != "step"}
            for entry, _ in self._entries(_LOGS[0])
        }

    def log(self, step: int, metrics: dict[str, float]) -> None:
        """JSON has no NaN or infinity, so those are written as null."""
        record = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._append("metrics.jsonl", step, [record])

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        self._append("samples.jsonl", step, samples)

    def _append(self, name: str, step: int, records: list[dict[str, Any]]) -> None:
        with self._writing(), open(self.path / name, "a", encoding="utf-8") as file:
            file.writelines(json.dumps({"step": step, **record}, allow_nan=False) + "\n" for record in records)

    def sync_logs(self) -> None:
        """Before a checkpoint counts, the steps up to it must be on the disk too."""
        sync(*(self.path / name for name in _LOGS if (self.path / name).exists()))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"cannot write in {self.path}: {error.strerror or summarize(error)}. "
                "Once that is mended, the same command goes on from the latest checkpoint"
            ) from None

    @contextmanager
    def writing_model(self, step: int) -> Iterator[Path]:
        """Yields a folder that replaces model/ once it is whole. An adapter/ in it is moved up."""
        partial = self.path / "model.partial"
        try:
            with self._writing():
                remove_folder(partial)
                partial.mkdir()
                yield partial
                if (partial / "adapter").exists():
                    publish_folder(partial / "adapter", self.path / "adapter")
                publish_folder(partial, self.path / "model")
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        self.note(exported_step=step)


def write_model_card(folder: Path, algorithm: str, data_hash: str, settings: dict[str, Any]) -> None:
    parent = settings["policy"]["model_name"]
    header = {"library_name": "transformers", "tags": [algorithm, "nemo-rl-lite"]}
    if not Path(parent).is_dir():  # the hub refuses a card whose base model is not one of its ids
        header["base_model"] = parent
    facts = _as_yaml({"parent": parent, "training_tokens_sha256": data_hash, "settings": settings})
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", facts))])  # longer than any in users' text
    body = f"# A model trained with {algorithm.upper()} by nemo_rl_lite\n\n{fence}yaml\n{facts}{fence}\n"
    (folder / "README.md").write_text(f"---\n{_as_yaml(header)}---\n\n{body}", encoding="utf-8")
