"""Streams rows from Parquet and Arrow files, and from Arrow tables."""

import io
import os
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from nemo_rl_lite.data.readers.json import parse_json
from nemo_rl_lite.data.readers.rows import MAX_CHARACTERS, TOO_LARGE, Row, within_limits
from nemo_rl_lite.utils.errors import InputError, summarize
from nemo_rl_lite.utils.memory_limit import with_memory_limit

BATCH_ROWS = 256
SLICE_BYTES = 4 << 20
DECODING_BYTES = 256 << 20  # the memory that decoding any file may take
DECODING_RATIO = 16  # and more for each of its bytes: a page of text is held compressed, unpacked and decoded
_PARQUET = b"PAR1"
_ARROW_FILE = b"ARROW1"
_ARROW_STREAM = b"\xff\xff\xff\xff"
MAGICS = (_PARQUET, _ARROW_FILE, _ARROW_STREAM)


def _as_json_value(value: Any, kind: pa.DataType) -> Any:
    """Converts an Arrow value to what JSON would have given."""
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        return parse_json(value)
    if isinstance(value, dict) and isinstance(kind, pa.StructType):
        # Arrow fills an object with nulls for the keys that only other rows have.
        return {key: _as_json_value(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_json_value(item, kind.value_type) for item in value]
    return value


def slices_of(batch: pa.RecordBatch, most_rows: int = BATCH_ROWS) -> Iterator[pa.RecordBatch]:
    """Cuts a batch into parts that are small enough to convert at once."""
    start = 0
    while start < len(batch):
        part = batch.slice(start, most_rows)
        while len(part) > 1 and part.nbytes > SLICE_BYTES:
            part = part.slice(0, len(part) // 2)
        yield part
        start += len(part)


def values_of(batch: pa.RecordBatch) -> list[Any]:
    """Converts each row to its fields, or to a BadExample."""
    kinds = dict(zip(batch.schema.names, batch.schema.types, strict=True))
    values = []
    for record in batch.to_pylist():
        fields = {column: _as_json_value(value, kinds[column]) for column, value in record.items()}
        values.append(within_limits(fields))
    return values


def _parquet_batches(path: bytes, most_rows: int) -> Iterator[tuple[pa.RecordBatch, float]]:
    parquet = pyarrow.parquet.ParquetFile(pa.OSFile(path), buffer_size=1 << 20, pre_buffer=False)
    rows_read = 0
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        if group.total_byte_size > max(DECODING_BYTES, group.num_rows * MAX_CHARACTERS):
            raise MemoryError  # even its average row is too large, so nothing is gained by unpacking it
        for batch in parquet.iter_batches(most_rows, row_groups=[index], use_threads=False):
            rows_read += len(batch)
            yield batch, rows_read / max(1, parquet.metadata.num_rows)


def _record_batches(path: bytes, start: bytes, most_rows: int) -> Iterator[tuple[pa.RecordBatch, float]]:
    """Yields a file's batches, each with the share of the file that has been read."""
    if start.startswith(_PARQUET):
        yield from _parquet_batches(path, most_rows)
        return
    mapped = pa.memory_map(path)  # so that an uncompressed batch takes no memory, however large
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if start.startswith(_ARROW_FILE):
        reader = pa.ipc.open_file(mapped, options=options)
        for index in range(reader.num_record_batches):
            yield reader.get_batch(index), (index + 1) / reader.num_record_batches
    else:
        for batch in pa.ipc.open_stream(mapped, options=options):
            yield batch, mapped.tell() / mapped.size()


def _decode(name: str, start: bytes, most_rows: int, skipped: int) -> Iterator[tuple[list[Any], float]]:
    """Yields the values of the rows after the first `skipped`, some at a time, with the share that has been read."""
    try:
        for batch, share in _record_batches(os.fsencode(name), start, most_rows):
            rest = batch.slice(min(skipped, len(batch)))
            skipped -= len(batch) - len(rest)
            for part in slices_of(rest, most_rows):
                yield values_of(part), share
    except MemoryError:  # Arrow's is an ArrowException too
        raise MemoryError from None
    except (pa.ArrowException, UnicodeError) as error:
        raise InputError(f"{name}: cannot be read: {summarize(error)}") from None


def read_arrow(file: io.BufferedReader) -> Iterator[tuple[Row, float]]:
    """Yields the rows of a file that starts with one of MAGICS, each with the share of the file that has been read.

    A kilobyte can decode to gigabytes, through compression, dictionaries or runs, and no header tells how many. So a
    child process decodes it under a memory limit.
    """
    start = file.peek(8)
    limit = DECODING_BYTES + DECODING_RATIO * os.fstat(file.fileno()).st_size
    number = 0
    for most_rows in (BATCH_ROWS, 1):  # large rows may fit one at a time
        parts = with_memory_limit(_decode(file.name, start, most_rows, skipped=number), limit)
        with closing(parts), suppress(MemoryError):
            for values, share in parts:
                for value in values:
                    number += 1
                    yield Row(f"{file.name}, row {number}", value), share
            return
    raise InputError(
        f"{file.name}, row {number + 1}: decoding it takes too much memory. Either a row here {TOO_LARGE}, or too "
        "many are compressed together; remove it, or save the file with smaller row groups or batches"
    )
