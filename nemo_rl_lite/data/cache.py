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
from nemo_rl_lite.utils.terminal import say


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


def _open(entry: Path, was_cached: bool) -> Prepared:
    table = pa.ipc.open_file(pa.memory_map(str(entry / "rows.arrow"))).read_all()
    summary = Summary(**json.loads((entry / "summary.json").read_text(encoding="utf-8")))
    return Prepared(table, summary, was_cached)


def load_or_prepare(sources: Sequence[Source], recorder: Recorder, config: DataConfig) -> Prepared:
    root = Path(config.cache_dir or cache_folder("data")).expanduser()
    entry = root / _key(sources, recorder)[:32]
    if os.path.isdir(entry):
        try:
            return _open(entry, was_cached=True)
        except (OSError, ValueError, TypeError) as error:
            say(f"Data: {entry} is damaged, and is made again: {summarize(error)}")
            shutil.rmtree(entry, ignore_errors=True)
    try:
        root.mkdir(parents=True, exist_ok=True)
        with atomic_folder(entry, concurrent=True) as partial:
            summary = prepare(sources, recorder, partial / "rows.arrow", config.num_workers)
            (partial / "summary.json").write_text(json.dumps(asdict(summary)), encoding="utf-8")
    except OSError as error:
        raise InputError(f"data.cache_dir: cannot write in {root}: {error.strerror or summarize(error)}") from None
    return _open(entry, was_cached=False)
