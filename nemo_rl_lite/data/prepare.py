"""Streams sources' rows through worker processes into an Arrow file, in order and in bounded memory."""

import hashlib
import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from nemo_rl_lite.data.formats import SAMPLE_ROWS, Shape, detect_shape, known_columns
from nemo_rl_lite.data.readers.rows import Row, first_rows, size_of
from nemo_rl_lite.data.readers.sources import Source
from nemo_rl_lite.data.records import SCHEMA, Recorded, Recorder
from nemo_rl_lite.utils.errors import RunError
from nemo_rl_lite.utils.terminal import share_done

CHUNK_ROWS = 1000
CHUNK_CHARACTERS = 1 << 21
MAX_WORKERS = 16  # by default; one process reads the rows, and feeds no more

Chunk = tuple[list[Row], Shape | None]
_recorder: Recorder  # of a worker process


@dataclass
class Summary:
    rows: int = 0
    kept: int = 0
    shapes: dict[str, list[str]] = field(default_factory=dict)  # the sources of each
    counts: dict[str, int] = field(default_factory=dict)  # of each note
    firsts: dict[str, str] = field(default_factory=dict)
    largest_id: int = 0
    tokens_sha256: str = ""

    def count(self, recorded: Recorded) -> None:
        self.rows += 1
        self.kept += bool(recorded.records)
        for what, where in recorded.notes.items():
            self.counts[what] = self.counts.get(what, 0) + 1
            self.firsts.setdefault(what, where)


def _chunks(sources: Sequence[Source], recorder: Recorder, summary: Summary) -> Iterator[Chunk]:
    recipe = recorder.recipe
    builder = recipe.builder
    for source in sources:
        rows = source.rows(known_columns([*recipe.columns.values(), *builder.numeric_columns]))
        sample = first_rows(rows, SAMPLE_ROWS)
        shape = detect_shape([row.value for row in sample], recipe.columns, builder.needs_pairs, builder.extra_fields)
        summary.shapes.setdefault(str(shape or "no known shape"), []).append(source.name)
        chunk = []
        size = 0
        for row in itertools.chain(sample, rows):
            chunk.append(row)
            size += size_of(row.value)
            if len(chunk) == CHUNK_ROWS or size > CHUNK_CHARACTERS:
                yield chunk, shape
                chunk = []
                size = 0
        yield chunk, shape


def _start_worker(recorder: Recorder) -> None:
    global _recorder
    _recorder = recorder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops the pool
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        if parent:
            parent.join()
            os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _record(chunk: Chunk, recorder: Recorder | None = None) -> list[Recorded]:
    rows, shape = chunk
    return [(recorder or _recorder).record(row, shape) for row in rows]


def _record_all(chunks: Iterator[Chunk], recorder: Recorder, workers: int) -> Iterable[list[Recorded]]:
    # The first chunks here, since a small file needs no workers, and a bad one is then refused at once.
    yield from (_record(chunk, recorder) for chunk in itertools.islice(chunks, None if workers == 1 else 2))
    # Forked workers share the imports and the tokenizer; new ones would take seconds and hundreds of MiB each.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (recorder,))
    pending: deque[Future[list[Recorded]]] = deque()
    try:
        for chunk in chunks:
            pending.append(pool.submit(_record, chunk))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    except BrokenProcessPool:
        raise RunError("a tokenizing process died, perhaps for want of memory; try data.num_workers=1") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _largest_id(batch: pa.RecordBatch) -> int:
    columns = [pc.list_flatten(batch[name], recursive=True) for name in ("prompt", "continuations")]
    return max(pc.max(ids).as_py() or 0 for ids in columns)


def prepare(sources: Sequence[Source], recorder: Recorder, path: Path, workers: int | None) -> Summary:
    """Tokenizes the sources into an Arrow file at `path`."""
    summary = Summary()
    digest = hashlib.sha256()
    workers = workers or min(MAX_WORKERS, len(os.sched_getaffinity(0)))
    with pa.ipc.new_file(str(path), SCHEMA) as writer, share_done("Tokenizing") as show:
        for chunk in _record_all(_chunks(sources, recorder, summary), recorder, workers):
            records = []
            for recorded in chunk:
                summary.count(recorded)
                records += recorded.records
            for record in records:
                digest.update(record.pop("tokens_digest"))
            batch = pa.RecordBatch.from_pylist(records, SCHEMA)
            writer.write_batch(batch)
            summary.largest_id = max(summary.largest_id, _largest_id(batch))
            show(sum(source.share_read for source in sources) / len(sources), f"{summary.rows:,} rows")
    summary.tokens_sha256 = digest.hexdigest()
    return summary
