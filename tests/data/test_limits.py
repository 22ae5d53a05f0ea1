"""A small file that unpacks to a great deal is refused before it is unpacked. Limits are lowered, to keep it quick."""

import bz2
import gzip
import mmap
import os
import signal
import time

import psutil
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from nemo_rl_lite.data.readers import arrow, rows
from nemo_rl_lite.data.readers.rows import Row, first_rows
from nemo_rl_lite.data.readers.sources import File
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.memory_limit import with_memory_limit
from tests.support.data import load

LINE = b'{"prompt": "a", "completion": "b"}\n'
HEADER = b"prompt,completion\n"
TOO_LARGE = "is larger than the limit of 4,194,304 characters"


def write_gzipped(path, start, unit, mebibytes):
    """The file's end is damaged, so a reader that gets that far gives another error."""
    member = gzip.compress(unit * ((1 << 20) // len(unit)))
    path.write_bytes(gzip.compress(start) + member * mebibytes + b"damaged")
    return path


@pytest.mark.parametrize(
    ("name", "start", "unit", "on_bad_row", "message"),
    [
        ("a.jsonl.gz", b'{"prompt": "', b"a", "error", f"line 1: {TOO_LARGE}"),
        ("a.jsonl.gz", b'{"prompt": "', b"a", "skip", "line 1: the next row does not begin within"),
        ("a.jsonl.gz", LINE, b"\n", "skip", "the next row does not begin within"),
        ("a.json.gz", b"[" + LINE, b" ", "skip", "the next row does not begin within"),
        ("a.csv.gz", HEADER, b"," * 999 + b"\n", "skip", "the next row does not begin within"),
        ("a.csv.gz", HEADER, b'"' + b"a" * 999 + b'\n",', "skip", f"line 2: {TOO_LARGE}"),
    ],
    ids=["a line", "a skipped line", "blank lines", "spaces in an array", "blank rows", "a row of many lines"],
)
def test_endless_text_is_not_read_to_its_end(tmp_path, monkeypatch, name, start, unit, on_bad_row, message):
    monkeypatch.setattr(rows, "MAX_GAP", 6 << 20)
    with pytest.raises(InputError, match=message):
        load(write_gzipped(tmp_path / name, start, unit, 24), algorithm="sft", on_bad_row=on_bad_row)


def test_another_compression_is_named(tmp_path):
    for name, content in (("bzip2", bz2.compress(LINE)), ("LZ4", pa.compress(LINE, "lz4", asbytes=True))):
        (tmp_path / "a.jsonl").write_bytes(content)
        with pytest.raises(InputError, match=f"is compressed with {name}; save it as"):
            load(tmp_path / "a.jsonl")


def test_a_cell_of_python_with_too_many_parts_is_not_parsed(tmp_path):
    (tmp_path / "a.csv").write_bytes(HEADER + b"\"[{'role': 1, 'content': [" + b"1," * 60_000 + b']}]",b\n')
    with pytest.raises(InputError, match="line 2: a cell that is not JSON has over 100,000 parts"):
        load(tmp_path / "a.csv", algorithm="sft")


@pytest.mark.parametrize("value", ["a" * 4_000_000, [{}] * 70_000], ids=["text", "objects"])
def test_few_large_rows_are_held_to_find_the_shape(value):
    assert len(first_rows(iter([Row("", {"a": value})] * 100), 100)) < 10


def repeated(length, count):
    return pa.DictionaryArray.from_arrays(pa.array([0] * count, pa.int32()), ["a" * length])


def write_parquet(path, cells, **options):
    table = pa.table({"prompt": cells})
    pyarrow.parquet.write_table(table, path, compression="zstd", store_schema=False, write_statistics=False, **options)


def write_arrow(path, cells):
    pyarrow.feather.write_feather(pa.table({"prompt": cells}), path, compression="zstd")


def in_one_list(cells):
    return pa.ListArray.from_arrays([0, len(cells)], cells)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: write_parquet(path, repeated(8_000_000, 256)), f"row 1: {TOO_LARGE}"),
        (lambda path: write_arrow(path, repeated(8_000_000, 256)), f"row 1: {TOO_LARGE}"),
        (lambda path: write_parquet(path, in_one_list(repeated(1_000_000, 2000))), "row 1: decoding it takes too much"),
        (lambda path: write_arrow(path, in_one_list(repeated(1_000_000, 2000))), "row 1: decoding it takes too much"),
    ],
    ids=["parquet", "arrow", "a list in parquet", "a list in arrow"],
)
def test_a_kilobyte_that_decodes_to_gigabytes_is_refused(tmp_path, monkeypatch, write, message):
    monkeypatch.setattr(arrow, "DECODING_BYTES", 64 << 20)
    write(tmp_path / "a")
    children = psutil.Process().children()
    with pytest.raises(InputError, match=message):
        load(tmp_path / "a", algorithm="grpo")
    assert set(psutil.Process().children()) <= set(children)


def test_rows_that_fit_only_one_at_a_time_are_each_read_once(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow, "DECODING_BYTES", 64 << 20)
    texts = [*map(str, range(300)), "a" * 1_000_000]
    indices = [*range(300), *[300] * 200, 7]
    write_parquet(tmp_path / "a", pa.DictionaryArray.from_arrays(indices, texts))
    for row, index in zip(File(str(tmp_path / "a"), None).rows(()), indices, strict=True):
        assert row.value == {"prompt": texts[index]}
    assert row.place.endswith("row 501")


def test_a_row_group_of_overlong_rows_is_not_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow, "DECODING_BYTES", 8 << 20)
    monkeypatch.setattr(arrow, "DECODING_RATIO", 1 << 20)
    write_parquet(tmp_path / "a", ["a", "b", "c" * 5_000_000, "d" * 5_000_000], row_group_size=2)
    with pytest.raises(InputError, match="row 3: decoding it takes too much"):
        load(tmp_path / "a", algorithm="grpo")


def test_a_child_that_grows_or_crashes_is_reported():
    def grow():
        held = mmap.mmap(-1, 64 << 20, flags=mmap.MAP_PRIVATE)  # new pages; the heap may have free ones
        held.write(b"a" * len(held))
        time.sleep(10)
        yield len(held)

    def crash():
        yield 1
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(MemoryError):
        list(with_memory_limit(grow(), 32 << 20))
    items = with_memory_limit(crash(), 32 << 20)
    assert next(items) == 1
    with pytest.raises(ChildProcessError):
        next(items)
