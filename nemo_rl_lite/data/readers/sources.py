"""Where rows come from: files of any container, told apart by content, hub datasets, and the built-in sets."""

import glob
import hashlib
import io
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import pyarrow as pa

from nemo_rl_lite.config.data import DataSource
from nemo_rl_lite.data.readers.arrow import MAGICS, load_hub_dataset, read_arrow, rows_of_batches, saved_dataset_files
from nemo_rl_lite.data.readers.csv import read_csv
from nemo_rl_lite.data.readers.json import read_json
from nemo_rl_lite.data.readers.rows import Row
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.text_files import as_text, open_binary

_OTHER_MAGICS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
}


class Source(Protocol):
    name: str
    share_read: float  # so far, for a progress bar

    def fingerprint(self) -> str:
        """Of its content."""

    def rows(self, known_columns: Collection[str]) -> Iterator[Row]: ...


@dataclass
class File:
    name: str
    encoding: str | None
    share_read: float = 0.0

    def fingerprint(self) -> str:
        with open_binary(Path(self.name)) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def rows(self, known_columns: Collection[str]) -> Iterator[Row]:
        with open_binary(Path(self.name)) as file:
            size = Path(self.name).stat().st_size
            for row in self._read(file, known_columns):
                self.share_read = file.tell() / size
                yield row

    def _read(self, file: io.BufferedReader, known_columns: Collection[str]) -> Iterator[Row]:
        for magic, kind in _OTHER_MAGICS.items():
            if file.peek(8).startswith(magic):
                raise InputError(f"{self.name}: is {kind}; save it as JSON Lines, JSON, CSV, TSV or Parquet")
        if file.peek(8).startswith(MAGICS):
            yield from read_arrow(file)
            return
        with as_text(file, self.encoding, hint=", or name its encoding, as in data.encoding=cp1252") as text:
            start, suffixes = text.read(1 << 16), Path(self.name.lower()).suffixes[-2:]
            if not start.strip():
                raise InputError(f"{self.name}: is empty")
            text.seek(0)
            is_json = start.lstrip()[0] in "{[" or {".json", ".jsonl", ".ndjson"}.intersection(suffixes)
            if is_json and not {".csv", ".tsv"}.intersection(suffixes):
                yield from read_json(self.name, text, start)
            else:
                yield from read_csv(self.name, text, known_columns)


@dataclass
class Table:
    name: str
    table: pa.Table
    digest: str
    share_read: float = 0.0

    def fingerprint(self) -> str:
        return self.digest

    def rows(self, known_columns: Collection[str]) -> Iterator[Row]:
        for number, row in enumerate(rows_of_batches(self.name, self.table.to_batches()), 1):
            self.share_read = number / len(self.table)
            yield row


def listed(name: str, rows: list[dict]) -> Table:
    return Table(name, pa.Table.from_pylist(rows), hashlib.sha256(repr(rows).encode()).hexdigest())


def _find_files(key: str, pattern: str, source: DataSource) -> list[Path]:
    path = Path(pattern).expanduser()
    if path.is_dir():
        if files := saved_dataset_files(key, path, source):
            return files
        raise InputError(f"{key}.data_path: {pattern} is a folder; name files, or a pattern such as {path / '*.jsonl'}")
    if source.split:
        raise InputError(f"{key}.split: {pattern} has no splits; only a saved or a hub dataset has")
    if path.exists() and not path.is_file():
        raise InputError(f"{key}.data_path: {pattern} is not a regular file, and must be read twice; save it first")
    matches = [path] if path.exists() else sorted(filter(Path.is_file, map(Path, glob.glob(str(path), recursive=True))))
    if not matches:
        raise InputError(f"{key}.data_path: no such file: {pattern} (looked from {Path.cwd()})")
    return matches


def find_sources(key: str, source: DataSource, encoding: str | None) -> list[Source]:
    """`key` is data.train or data.validation."""
    if source.dataset_name:
        return [Table(source.dataset_name, *load_hub_dataset(key, source))]
    patterns = [source.data_path] if isinstance(source.data_path, str) else source.data_path or []
    return [File(str(path), encoding) for pattern in patterns for path in _find_files(key, pattern, source)]
