"""Keeps prepared rows in memory-mapped files, named by all that decides them."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import pyarrow as pa

from nemo_rl_lite.config.data import DataConfig
from nemo_rl_lite.data.prepare import Summary, prepare
from nemo_rl_lite.data.readers.sources import Source
from nemo_rl_lite.data.records import Recorder
from nemo_rl_lite.utils.errors import InputError, summarize
from nemo_rl_lite.utils.shipped import cache_folder
from nemo_rl_lite.utils.terminal import say


def _key(sources: Sequence[Source], recorder: Recorder) -> str:
    """This package's own code is part of it, so that no later version reads an earlier one's tokens."""
    code = [path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.rglob("*.py"))]
    content = [(source.name, source.fingerprint()) for source in sources]
    return hashlib.sha256(
        json.dumps([code, content, asdict(recorder.recipe), recorder.encoder.fingerprint()]).encode()
    ).hexdigest()


def _open(entry: Path) -> tuple[pa.Table, Summary]:
    table = pa.ipc.open_file(pa.memory_map(str(entry / "rows.arrow"))).read_all()
    return table, Summary(**json.loads((entry / "summary.json").read_text(encoding="utf-8")))


def load_or_prepare(
    sources: Sequence[Source], recorder: Recorder, config: DataConfig
) -> tuple[pa.Table, Summary, bool]:
    """The last value says whether the cache had them."""
    root = Path(config.cache_dir or cache_folder("data")).expanduser()
    entry = root / _key(sources, recorder)[:32]
    if os.path.isdir(entry):
        try:
            return *_open(entry), True
        except (OSError, ValueError, TypeError) as error:
            say(f"Data: {entry} is damaged, and is made again: {summarize(error)}")
            shutil.rmtree(entry, ignore_errors=True)
    try:
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root, prefix="partial-") as scratch:
            (made := Path(scratch, "entry")).mkdir()
            summary = prepare(sources, recorder, made / "rows.arrow", config.num_workers)
            (made / "summary.json").write_text(json.dumps(asdict(summary)), encoding="utf-8")
            try:
                made.rename(entry)
            except OSError:
                if not entry.is_dir():  # or else another run has just made the same
                    raise
    except OSError as error:
        raise InputError(f"data.cache_dir: cannot write in {root}: {error.strerror or summarize(error)}") from None
    return *_open(entry), False
