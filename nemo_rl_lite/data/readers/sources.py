"""Finds the sources of rows: files, whose format is told by their content, hub datasets, and rows in memory."""

import glob
import hashlib
import io
import os
import pickle
from collections.abc import Collection, Generator, Iterator, Mapping, Sized
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from nemo_rl_lite.config.data import DataConfig, DataSource
from nemo_rl_lite.data.readers.arrow import MAGICS, read_arrow, slices_of, values_of
from nemo_rl_lite.data.readers.csv import read_csv
from nemo_rl_lite.data.readers.huggingface import load_hub_dataset, saved_dataset_files
from nemo_rl_lite.data.readers.json import read_json
from nemo_rl_lite.data.readers.rows import BadExample, Row, within_limits
from nemo_rl_lite.utils.errors import InputError, summarize
from nemo_rl_lite.utils.terminal import warn
from nemo_rl_lite.utils.text_files import as_text, open_binary

MAX_WARNINGS = 5  # for each file
_UNSUPPORTED_MAGICS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"\x04\x22\x4d\x18": "compressed with LZ4",
    b"7z\xbc\xaf": "a 7z archive",
    **{b"BZh%d1AY" % level: "compressed with bzip2" for level in range(1, 10)},
}


class Source(Protocol):
    name: str
    share_read: float  # so far, for a progress bar
    warnings: list[str]  # that reading it has given, for the cache to repeat

    def fingerprint(self) -> str:
        """Returns a hash of the content."""

    def check_unchanged(self) -> None:
        """Raises InputError if the content may have changed since `fingerprint`."""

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


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass
class File:
    """A source that streams one file."""

    name: str
    encoding: str | None
    skips_bad_rows: bool = False
    share_read: float = 0.0
    warnings: list[str] = field(default_factory=list)
    _hashed: tuple[tuple[int, ...], str] | None = None

    def _version_and_hash(self) -> tuple[tuple[int, ...], str]:
        """Returns both, since a hash misses a change that was undone, and a coarse clock misses a quick one."""
        with open_binary(Path(self.name)) as file:
            return _version(os.fstat(file.fileno())), hashlib.file_digest(file, "sha256").hexdigest()

    def fingerprint(self) -> str:
        self._hashed = self._version_and_hash()
        return self._hashed[1]

    def check_unchanged(self) -> None:
        if self._version_and_hash() != self._hashed:
            raise InputError(f"{self.name}: changed while it was being read; start again once nothing writes to it")

    def rows(self, known_columns: Collection[str]) -> Iterator[Row]:
        self.warnings = []
        with open_binary(Path(self.name)) as file, closing(self._read(file, known_columns)) as rows:
            for row in rows:
                # At once, since a bad row may be vast, and rows are read well ahead of their use.
                if isinstance(row.value, BadExample) and not self.skips_bad_rows:
                    raise InputError(f"{row.place}: {row.value}. data.on_bad_row=skip skips such rows")
                yield row

    def _warn(self, text: str) -> None:
        if len(self.warnings) > MAX_WARNINGS:
            return
        if len(self.warnings) == MAX_WARNINGS:
            text = f"{self.name} has more such lines"
        self.warnings.append(text)
        warn(text)

    def _read(self, file: io.BufferedReader, known_columns: Collection[str]) -> Generator[Row, None, None]:
        first_bytes = file.peek(8)
        for magic, kind in _UNSUPPORTED_MAGICS.items():
            if first_bytes.startswith(magic):
                raise InputError(f"{self.name}: is {kind}; save it as JSON Lines, JSON, CSV, TSV or Parquet")
        if first_bytes.startswith(MAGICS):
            for row, share in read_arrow(file):
                self.share_read = share
                yield row
            return
        with as_text(file, self.encoding, hint=", or name its encoding, as in data.encoding=cp1252") as text:
            start = text.read(1 << 16)
            if not start.strip():
                raise InputError(f"{self.name}: is empty")
            text.seek(0)
            if _is_json(self.name, start):
                rows = read_json(self.name, text, start)
            else:
                rows = read_csv(self.name, text, known_columns, self._warn)
            size = max(1, os.fstat(file.fileno()).st_size)
            for row in rows:
                self.share_read = file.tell() / size
                yield row


@dataclass
class Table:
    """A source that is an Arrow table already."""

    name: str
    table: pa.Table
    digest: str
    share_read: float = 0.0
    warnings: list[str] = field(default_factory=list)

    def fingerprint(self) -> str:
        return self.digest

    def check_unchanged(self) -> None:
        """Does nothing, since a table cannot change."""

    def rows(self, known_columns: Collection[str]) -> Iterator[Row]:
        parts = (part for batch in self.table.to_batches() for part in slices_of(batch))
        values = (value for part in parts for value in values_of(part))
        for number, value in enumerate(values, 1):
            self.share_read = number / len(self.table)
            yield Row(f"{self.name}, row {number}", value)


@dataclass
class Listed:
    """A source of rows that a program holds."""

    name: str
    values: Collection[Any]
    share_read: float = 0.0
    warnings: list[str] = field(default_factory=list)

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for row in self.rows(()):
            try:
                digest.update(pickle.dumps(row.value))  # a repr would leave out the middle of an array
            except Exception as error:  # each object refuses in its own way
                raise InputError(f"{row.place}: holds something that is not data: {summarize(error)}") from None
        return digest.hexdigest()

    def check_unchanged(self) -> None:
        """Does nothing, since the program waits for the run."""

    def rows(self, known_columns: Collection[str]) -> Iterator[Row]:
        for number, value in enumerate(self.values, 1):
            self.share_read = number / len(self.values)
            yield Row(f"{self.name}, row {number}", within_limits(value))


def in_memory(name: str, rows: Any) -> Listed:
    """Makes a source of a list of dicts, or of a `datasets.Dataset`."""
    is_collection = isinstance(rows, Sized) and not isinstance(rows, str | bytes | Mapping)
    if not is_collection or hasattr(rows, "iterrows"):  # a DataFrame would yield its columns' names
        raise InputError(f"{name} should be a list of dicts or one datasets.Dataset, got a {type(rows).__name__}")
    return Listed(name, rows)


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


def find_sources(key: str, source: DataSource, config: DataConfig) -> list[Source]:
    """Lists the sources that a config section names, in order. `key` is data.train or data.validation."""
    if source.dataset_name:
        table, digest = load_hub_dataset(key, source)
        return [Table(source.dataset_name, table, digest)]
    patterns = [source.data_path] if isinstance(source.data_path, str) else source.data_path
    sources: list[Source] = []
    for pattern in patterns or []:
        for path in _find_files(key, pattern, source):
            sources.append(File(str(path), config.encoding, skips_bad_rows=config.on_bad_row == "skip"))
    return sources
