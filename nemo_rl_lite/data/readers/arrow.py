"""Streams rows from Parquet and Arrow files, and finds those of a saved or a hub dataset."""

import io
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from nemo_rl_lite.config.data import DataSource
from nemo_rl_lite.data.readers.json import parse_json
from nemo_rl_lite.data.readers.rows import Row, within_limits
from nemo_rl_lite.utils.errors import InputError, summarize
from nemo_rl_lite.utils.text_files import read_text

BATCH_ROWS = 256
MAGICS = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"  # Parquet, and Arrow's two forms


def _plain(value: Any, kind: pa.DataType) -> Any:
    """As JSON would have given it. Arrow fills an object with nulls for the keys that only other rows have."""
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        return parse_json(value)
    if isinstance(value, dict) and isinstance(kind, pa.StructType):
        return {key: _plain(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_plain(item, kind.value_type) for item in value]
    return value


def rows_of_batches(name: str, batches: Iterable[pa.RecordBatch]) -> Iterator[Row]:
    number = 0
    for batch in batches:
        kinds = dict(zip(batch.schema.names, batch.schema.types, strict=True))
        for start in range(0, len(batch), BATCH_ROWS):
            for fields in batch.slice(start, BATCH_ROWS).to_pylist():
                number += 1
                yield Row(f"{name}, row {number}", within_limits({k: _plain(v, kinds[k]) for k, v in fields.items()}))


def read_arrow(file: io.BufferedReader) -> Iterator[Row]:
    start = file.peek(8)
    try:
        if start.startswith(b"PAR1"):
            reader = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            batches = reader.iter_batches(BATCH_ROWS, use_threads=False)
        elif start.startswith(b"ARROW1"):
            batches = map((reader := pa.ipc.open_file(file)).get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
        yield from rows_of_batches(file.name, batches)
    except (pa.ArrowException, UnicodeError) as error:
        raise InputError(f"{file.name}: cannot be read: {summarize(error)}") from None


def _choose_split(key: str, source: DataSource, splits: list[str]) -> str:
    wanted = source.split or key.removeprefix("data.")
    if wanted not in splits:
        raise InputError(f"{key}.split: the dataset has no split {wanted!r}; it has {', '.join(splits)}")
    return wanted


def saved_dataset_files(key: str, folder: Path, source: DataSource) -> list[Path]:
    """The files of a folder that `save_to_disk` wrote; none if it is another folder."""
    try:
        if (index := folder / "dataset_dict.json").exists():
            folder /= _choose_split(key, source, json.loads(read_text(index))["splits"])
        if not (index := folder / "state.json").exists():
            return []
        return [folder / entry["filename"] for entry in json.loads(read_text(index))["_data_files"]]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{key}.data_path: {index} is not as save_to_disk writes it") from None


def load_hub_dataset(key: str, source: DataSource) -> tuple[pa.Table, str]:
    """A memory-mapped table, and a fingerprint of its content."""
    split = source.split or key.removeprefix("data.")
    try:
        import datasets

        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # telemetry
        datasets.disable_progress_bars()
        dataset = datasets.load_dataset(source.dataset_name, source.subset, split=split)
    except Exception as error:  # the hub's client and each format's builder raise their own kinds
        raise InputError(
            f"{key}.dataset_name: the split {split!r} of {source.dataset_name!r} cannot be loaded: {summarize(error)}"
        ) from None
    return dataset.data.table, dataset._fingerprint
