"""Streams rows from Parquet and Arrow files, and from Arrow tables."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from nemo_rl_lite.data.readers.json import parse_json
from nemo_rl_lite.data.readers.rows import Row, within_limits
from nemo_rl_lite.utils.errors import InputError, summarize

BATCH_ROWS = 256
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


def rows_of_batches(name: str, batches: Iterable[pa.RecordBatch]) -> Iterator[Row]:
    """Yields the rows of record batches, converting BATCH_ROWS at a time to bound the memory."""
    number = 0
    for batch in batches:
        kinds = dict(zip(batch.schema.names, batch.schema.types, strict=True))
        for start in range(0, len(batch), BATCH_ROWS):
            for record in batch.slice(start, BATCH_ROWS).to_pylist():
                number += 1
                fields = {column: _as_json_value(value, kinds[column]) for column, value in record.items()}
                yield Row(f"{name}, row {number}", within_limits(fields))


def _record_batches(file: io.BufferedReader) -> Iterator[pa.RecordBatch]:
    start = file.peek(8)
    if start.startswith(_PARQUET):
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        yield from parquet.iter_batches(BATCH_ROWS, use_threads=False)
    elif start.startswith(_ARROW_FILE):
        reader = pa.ipc.open_file(file)
        for index in range(reader.num_record_batches):
            yield reader.get_batch(index)
    else:
        yield from pa.ipc.open_stream(file)


def read_arrow(file: io.BufferedReader) -> Iterator[Row]:
    """Yields the rows of a file that starts with one of MAGICS."""
    try:
        yield from rows_of_batches(file.name, _record_batches(file))
    except (pa.ArrowException, UnicodeError) as error:
        raise InputError(f"{file.name}: cannot be read: {summarize(error)}") from None
