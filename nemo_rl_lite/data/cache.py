"""Keeps tokenized examples in memory-mapped files, named by a hash of all that decides them."""

import hashlib
import inspect
import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from nemo_rl_lite.config.data import DataConfig
from nemo_rl_lite.data.prepare import Summary, prepare
from nemo_rl_lite.data.readers.sources import Source
from nemo_rl_lite.data.records import Recorder
from nemo_rl_lite.utils.errors import InputError, summarize
from nemo_rl_lite.utils.files import atomic_folder
from nemo_rl_lite.utils.shipped import cache_folder
from nemo_rl_lite.utils.terminal import say, warn

_ROWS = "rows.arrow"
_SUMMARY = "summary.json"
_WARNINGS = "warnings.json"
_CHECKSUM = "checksum"


class Prepared(NamedTuple):
    table: pa.Table
    summary: Summary
    was_cached: bool


def _key(sources: Sequence[Source], recorder: Recorder) -> str:
    """Hashes the inputs and the code that reads them, so that no later version reads an earlier one's tokens."""
    builder = type(recorder.recipe.builder)
    files = [*sorted(Path(__file__).parent.rglob("*.py")), Path(inspect.getfile(builder))]
    code = [path.read_text(encoding="utf-8") for path in files]
    content = [(source.name, source.fingerprint()) for source in sources]
    inputs = [code, builder.__name__, content, asdict(recorder.recipe), recorder.encoder.fingerprint()]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()


def _checksum(folder: Path, key: str) -> str:
    """Hashes an entry's files. With the key, so that another entry's files do not pass for these."""
    digest = hashlib.sha256(key.encode())
    for name in (_ROWS, _SUMMARY, _WARNINGS):
        with open(folder / name, "rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _open(entry: Path, was_cached: bool) -> Prepared:
    """Maps an entry. Raises OSError or ValueError if it is damaged."""
    if (entry / _CHECKSUM).read_text(encoding="utf-8") != _checksum(entry, entry.name):
        raise ValueError("its files do not match their checksum")
    table = pa.ipc.open_file(pa.memory_map(str(entry / _ROWS))).read_all()
    summary = Summary(**json.loads((entry / _SUMMARY).read_bytes()))
    if was_cached:
        for text in json.loads((entry / _WARNINGS).read_bytes()):
            warn(text)
    return Prepared(table, summary, was_cached)


def _check_unchanged(sources: Sequence[Source]) -> None:
    for source in sources:
        source.check_unchanged()


def _write(entry: Path, sources: Sequence[Source], recorder: Recorder, workers: int | None) -> None:
    """Tokenizes the sources into an entry, unless one has changed since it was hashed for the entry's name."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    with atomic_folder(entry, concurrent=True) as partial:
        try:
            summary = prepare(sources, recorder, partial / _ROWS, workers)
        except InputError:
            _check_unchanged(sources)  # the cause, if a row was bad for being half written
            raise
        _check_unchanged(sources)
        warnings = [text for source in sources for text in source.warnings]
        (partial / _SUMMARY).write_text(json.dumps(asdict(summary)), encoding="utf-8")
        (partial / _WARNINGS).write_text(json.dumps(warnings), encoding="utf-8")
        (partial / _CHECKSUM).write_text(_checksum(partial, entry.name), encoding="utf-8")


def load_or_prepare(sources: Sequence[Source], recorder: Recorder, config: DataConfig) -> Prepared:
    root = Path(config.cache_dir or cache_folder("data")).expanduser()
    entry = root / _key(sources, recorder)[:32]
    if os.path.isdir(entry):
        try:
            return _open(entry, was_cached=True)
        except (OSError, ValueError) as error:
            say(f"Data: {entry} is damaged, and is made again: {summarize(error)}")
            shutil.rmtree(entry, ignore_errors=True)
    try:
        _write(entry, sources, recorder, config.num_workers)
    except OSError as error:
        raise InputError(f"data.cache_dir: cannot write in {root}: {error.strerror or summarize(error)}") from None
    try:
        return _open(entry, was_cached=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"data.cache_dir: {entry} is damaged, and could not be replaced: {summarize(error)}; "
            "delete it, or name another folder"
        ) from None
