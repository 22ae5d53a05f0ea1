"""Reads and writes the files in a run's `output_dir`."""

import json
import math
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from nemo_rl_lite.utils.errors import InputError, RunError, summarize
from nemo_rl_lite.utils.files import atomic_folder, publish_folder, sync, write_atomically
from nemo_rl_lite.utils.redaction import MARK, redacted

RECORD = "run.json"
REPORT = "report.html"
METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
VALIDATION_SAMPLES = "validation_samples.jsonl"
RECENT_SAMPLES = 200
_LOGS = (METRICS, SAMPLES, VALIDATION_SAMPLES)
_OURS = ("config.yaml", *_LOGS, "model", "adapter", "model.partial")


def without_interpolation(text: str) -> str:
    """Escapes each ${, which Hydra would read as the start of an interpolation."""
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", text)


class _ConfigDumper(yaml.SafeDumper):
    """Writes text so that `--config` reads the same text back, taking a secret from the environment again."""

    def represent_text(self, text: str) -> yaml.Node:
        escaped = MARK.sub(r"${oc.env:\1}", without_interpolation(text))
        looks_numeric = re.fullmatch(r"[-+.\d_eE]+", text)  # 1e5 is text to YAML 1.1, but a number to Hydra
        return self.represent_scalar("tag:yaml.org,2002:str", escaped, style="'" if looks_numeric else None)


_ConfigDumper.add_representer(str, _ConfigDumper.represent_text)


def config_as_yaml(settings: dict[str, Any]) -> str:
    return yaml.dump(redacted(settings), Dumper=_ConfigDumper, sort_keys=False, allow_unicode=True)


def as_json_values(metrics: dict[str, float]) -> dict[str, float | None]:
    """Replaces NaN and infinity, which JSON lacks, with null."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def _parse_entry(line: bytes) -> dict[str, Any] | None:
    """Parses a line of a log. Returns None for one that a kill cut short, or that is not ours."""
    try:
        entry = json.loads(line)
    except ValueError:
        return None
    is_entry = line.endswith(b"\n") and isinstance(entry, dict) and type(entry.get("step")) is int
    return entry if is_entry else None


def timestamped_folder(algorithm: str) -> Path:
    return Path("outputs", f"{algorithm}-{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}")


def model_of(name: str) -> str:
    """Returns a finished run's model/, or any other name as it is."""
    folder = Path(name).expanduser()
    return str(folder / "model") if (folder / RECORD).exists() and (folder / "model").is_dir() else name


class RunFolder:
    """A run's `output_dir`. It is written only from `begin` on, so that a run that cannot start leaves nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self.recent_samples: deque[dict[str, Any]] = deque(maxlen=RECENT_SAMPLES)

    def check_usable(self) -> None:
        taken = [name for name in _OURS if os.path.lexists(self.path / name)]
        if not self.record() and taken:
            raise InputError(
                f"output_dir: {self.path} already holds {taken[0]}, which is never overwritten, and no {RECORD} "
                "to resume by; name another"
            )
        existing = next(folder for folder in (self.path, *self.path.parents) if os.path.exists(folder))
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(f"output_dir: {existing} is not a folder that can be written to")

    def record(self) -> dict[str, Any]:
        """Returns which run this is and how far it got, or nothing for a new folder."""
        path = self.path / RECORD
        if not os.path.lexists(path):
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
            write_atomically(self.path / RECORD, json.dumps(self.record() | facts, indent=1).encode())

    def begin(self, record: dict[str, Any], after_step: int) -> None:
        """Starts or resumes the run. What was logged after `after_step` is dropped, since it will be logged again."""
        self.note(**record)
        with self._writing():
            write_atomically(self.path / "config.yaml", config_as_yaml(record["settings"]).encode())
            (self.path / METRICS).touch()
            for name in _LOGS:
                if (self.path / name).exists():
                    kept = [end for entry, end in self._entries(name) if after_step and entry["step"] <= after_step]
                    os.truncate(self.path / name, max(kept, default=0))
            self.recent_samples.clear()
            self.recent_samples.extend(sample for sample, _ in self._entries(SAMPLES))

    def _entries(self, name: str) -> Iterator[tuple[dict[str, Any], int]]:
        """Yields a log's entries, each with the offset of its end."""
        with suppress(FileNotFoundError), open(self.path / name, "rb") as file:
            for line in iter(file.readline, b""):
                entry = _parse_entry(line)
                if entry:
                    yield entry, file.tell()

    def history(self) -> dict[int, dict[str, float]]:
        """Returns each step's metrics, with NaN for null."""
        history = {}
        for entry, _ in self._entries(METRICS):
            step = entry.pop("step")
            history[step] = {key: value if isinstance(value, int | float) else math.nan for key, value in entry.items()}
        return history

    def samples(self, steps: set[int]) -> dict[int, list[dict[str, Any]]]:
        found = defaultdict(list)
        for sample, _ in self._entries(SAMPLES):
            if sample["step"] in steps and isinstance(sample.get("prompt"), list) and "completion" in sample:
                found[sample["step"]].append(sample)
        return found

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._append(METRICS, step, [as_json_values(metrics)])

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        self._append(SAMPLES, step, samples)
        self.recent_samples.extend({"step": step, **sample} for sample in samples)

    def log_validation_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        self._append(VALIDATION_SAMPLES, step, samples)

    def _append(self, name: str, step: int, records: list[dict[str, Any]]) -> None:
        with self._writing(), open(self.path / name, "a", encoding="utf-8") as file:
            file.writelines(json.dumps({"step": step, **record}, allow_nan=False) + "\n" for record in records)

    def sync_logs(self) -> None:
        """Flushes the logs to disk. A checkpoint counts only once the steps up to it are there too."""
        sync(*(self.path / name for name in _LOGS if (self.path / name).exists()))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"cannot write in {self.path}: {error.strerror or summarize(error)}. "
                "Once that is mended, the same command resumes from the latest checkpoint"
            ) from None

    @contextmanager
    def writing_model(self, last_step: int, model_step: int) -> Iterator[Path]:
        """Yields a folder for the weights of `model_step`. It replaces model/ once whole, and its adapter/ moves up."""
        with self._writing(), atomic_folder(self.path / "model") as partial:
            yield partial
            if (partial / "adapter").exists():
                publish_folder(partial / "adapter", self.path / "adapter")
        self.note(exported_step=last_step, model_step=model_step)


def save_evaluated_samples(folder: RunFolder, algorithm: str, samples: list[dict[str, Any]]) -> Path:
    """Writes an evaluation's completions in `folder` or, if that holds a run or earlier ones, in a new one inside."""
    path = folder.path
    while os.path.lexists(path / RECORD) or os.path.lexists(path / VALIDATION_SAMPLES):
        path /= f"eval-{timestamped_folder(algorithm).name}"
    with suppress(OSError):  # writing says what is wrong
        path.mkdir(parents=True)
    RunFolder(path).log_validation_samples(0, samples)
    return path / VALIDATION_SAMPLES
