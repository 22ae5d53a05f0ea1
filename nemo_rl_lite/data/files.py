"""Finds data files and reads their rows, each with its place for messages."""

import glob
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl_lite.errors import InputError
from nemo_rl_lite.textfile import read_text

_OTHER_FORMATS = {".csv", ".tsv", ".parquet", ".arrow", ".xlsx"}
_GAP = re.compile(r"[\s\ufeff]*")  # a byte-order mark too, which joining two files leaves in the middle
_GAP_IN_ARRAY = re.compile(r"[\s,]*")


class BadRow(Exception):
    """What is wrong with one row. The caller adds where it is."""


@dataclass(frozen=True)
class Row:
    place: str
    value: Any  # a BadRow where the text could not be parsed


def find_files(key: str, patterns: str | list[str]) -> list[Path]:
    found = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        path = Path(pattern).expanduser()
        if path.is_dir():
            raise InputError(f"{key}: {pattern} is a folder; name files, or a pattern such as {path / '*.jsonl'}")
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
        if not matches:
            raise InputError(f"{key}: no such file: {pattern} (looked from {Path.cwd()})")
        found += matches
    return found


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"the field {max(names, key=names.count)!r} is there twice")
    return fields


# Numbers are kept as they were written, so that a reply of 1.50 does not become 1.5.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=_refuse_repeats)


def _reason(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    return "nested too deeply" if isinstance(error, RecursionError) else str(error)


def _read_lines(path: Path, text: str) -> Iterator[Row]:
    # Not splitlines(), which also splits at characters that JSON allows inside a string.
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip().removeprefix("\ufeff"):
            try:
                value = _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                value = BadRow(_reason(error))
            yield Row(f"{path}, line {number}", value)


def _read_document(path: Path, text: str) -> Iterator[Row]:
    """An array of rows, or rows that span lines. After a syntax error there is no telling where the next one starts."""
    in_array = text.lstrip().startswith("[")
    gap, at = (_GAP_IN_ARRAY, text.index("[") + 1) if in_array else (_GAP, 0)
    line, counted = 1, 0
    while (match := gap.match(text, at)) and (at := match.end()) < len(text):
        line, counted = line + text.count("\n", counted, at), at
        if in_array and text[at] == "]":
            if text[at + 1 :].strip():
                raise InputError(f"{path}, line {line}: more text follows the array; each row should be an object")
            return
        try:
            value, at = _DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {getattr(error, 'lineno', line)}: {_reason(error)}") from None
        yield Row(f"{path}, line {line}", value)
    if in_array:
        raise InputError(f"{path}: the array is never closed, so the file may be cut short")


def read_rows(path: Path) -> Iterator[Row]:
    """JSON Lines, or a JSON array, told apart by content."""
    if Path(path.name.lower().removesuffix(".gz")).suffix in _OTHER_FORMATS:
        raise InputError(f"{path}: only JSON Lines and JSON files can be read")
    text = read_text(path)
    if not text or text.isspace():
        raise InputError(f"{path}: is empty")
    is_document = re.match(r"\s*(\[|\{[ \t]*\n)", text)
    return _read_document(path, text) if is_document else _read_lines(path, text)
