"""Finds the sources of rows: files, whose format is told by their content, hub datasets, and the built-in sets."""

import glob
import hashlib
import io
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from nemo_rl_lite.config.data import DataSource
from nemo_rl_lite.data.readers.arrow import MAGICS, read_arrow, rows_of_batches
from nemo_rl_lite.data.readers.csv import read_csv
from nemo_rl_lite.data.readers.huggingface import load_hub_dataset, saved_dataset_files
from nemo_rl_lite.data.readers.json import read_json
from nemo_rl_lite.data.readers.rows import Row
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.text_files import as_text, open_binary

_UNSUPPORTED_MAGICS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
}


class Source(Protocol):
    name: str
    share_read: float  # so far, for a progress bar

    def fingerprint(self) -> str:
        """Returns a hash of the content."""

    def rows(self, known_columns: Collection[str]) -> Iterator[Row]:
        """Yields the rows in order. `known_columns` helps to find a CSV file's header."""


def _is_json(name: str, start: str) -> bool:
    """Tells JSON from CSV by the file's suffix, or else by its first character."""
    suffixes = set(Path(name.lower()).suffixes[-2:])  # two, for .csv.gz
    if suffixes & {".csv", ".tsv"}:
        return False
    if suffixes & {".json", ".jsonl", ".ndjson"}:
        return True
    return start.lstrip().startswith(("{", "["))


@dataclass
class File:
    """A source that streams one file."""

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
        first_bytes = file.peek(8)
        for magic, kind in _UNSUPPORTED_MAGICS.items():
            if first_bytes.startswith(magic):
                raise InputError(f"{self.name}: is {kind}; save it as JSON Lines, JSON, CSV, TSV or Parquet")
        if first_bytes.startswith(MAGICS):
            yield from read_arrow(file)
            return
        with as_text(file, self.encoding, hint=", or name its encoding, as in data.encoding=cp1252") as text:
            start = text.read(1 << 16)
            if not start.strip():
                raise InputError(f"{self.name}: is empty")
            text.seek(0)
            if _is_json(self.name, start):
                yield from read_json(self.name, text, start)
            else:
                yield from read_csv(self.name, text, known_columns)


@dataclass
class Table:
    """A source that is an Arrow table already."""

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


def listed(name: str, rows: list[dict[str, Any]]) -> Table:
    """Makes a source of rows that are in memory."""
    digest = hashlib.sha256(repr(rows).encode()).hexdigest()
    return Table(name, pa.Table.from_pylist(rows), digest)


def _find_files(key: str, pattern: str, source: DataSource) -> list[Path]:
    """Resolves one data_path: a saved dataset's folder, a file, or a glob pattern."""
    path = Path(pattern).expanduser()
    if path.is_dir():
        files = saved_dataset_files(key, path, source)
        if files:
            return files
        raise InputError(f"{key}.data_path: {pattern} is a folder; name files, or a pattern such as {path / '*.jsonl'}")
    if source.split:
        raise InputError(f"{key}.split: {pattern} has no splits; only a saved or a hub dataset has")
    if path.is_file():  # before globbing, since a name may hold [ or *
        return [path]
    if path.exists():
        raise InputError(f"{key}.data_path: {pattern} is not a regular file, and must be read twice; save it first")
    matches = [Path(match) for match in glob.glob(str(path), recursive=True)]
    files = sorted(match for match in matches if match.is_file())
    if not files:
        raise InputError(f"{key}.data_path: no such file: {pattern} (looked from {Path.cwd()})")
    return files


def find_sources(key: str, source: DataSource, encoding: str | None) -> list[Source]:
    """Lists the sources that a config section names, in order. `key` is data.train or data.validation."""
    if source.dataset_name:
        table, digest = load_hub_dataset(key, source)
        return [Table(source.dataset_name, table, digest)]
    patterns = [source.data_path] if isinstance(source.data_path, str) else source.data_path
    sources: list[Source] = []
    for pattern in patterns or []:
        for path in _find_files(key, pattern, source):
            sources.append(File(str(path), encoding))
    return sources
