"""Streams rows from JSON Lines, a JSON array, or JSON objects that each span lines.

ijson is not used for arrays. It gives no line numbers for messages, does not bound a row's size, and does not keep a
number as it was written.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from nemo_rl_lite.data.readers.rows import (
    MAX_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    BadExample,
    Gap,
    Row,
    Written,
    within_limits,
)
from nemo_rl_lite.utils.errors import InputError

_DOCUMENT_START = re.compile(r"\s*(\[|\{[ \t]*\n)")  # an array, or an object that spans lines
_ROW_START = re.compile(r"[^\s\ufeff]")  # joining two files leaves a byte-order mark in the middle
_ROW_START_IN_ARRAY = re.compile(r"[^\s,]")


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"the field {name!r} is there twice")
        fields[name] = value
    return fields


_DECODER = json.JSONDecoder(parse_float=Written, object_pairs_hook=_refuse_repeats)


def _reason(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    return TOO_DEEP if isinstance(error, RecursionError) else str(error)


def parse_json(text: str) -> Any:
    """Parses one value. If it is invalid or over the limits, returns a BadExample."""
    try:
        return within_limits(_DECODER.decode(text))
    except (ValueError, RecursionError) as error:
        return BadExample(_reason(error))


def _read_lines(name: str, text: TextIO) -> Iterator[Row]:
    lines = iter(lambda: text.readline(MAX_CHARACTERS + 1), "")
    gap = Gap()
    for number, line in enumerate(lines, 1):
        place = f"{name}, line {number}"
        if len(line) > MAX_CHARACTERS:
            yield Row(place, BadExample(TOO_LARGE))
            gap.close()
            while line and not line.endswith("\n"):  # skip the rest of it
                line = text.readline(MAX_CHARACTERS)
                gap.add(len(line), place)
            continue
        content = line.strip().removeprefix("\ufeff")
        if content:
            yield Row(place, parse_json(content))
            gap.close()
        else:
            gap.add(len(line), place)


class _Window:
    """A sliding view of a JSON document, long enough to hold any row that is within the size limit."""

    def __init__(self, name: str, stream: TextIO) -> None:
        self._name = name
        self._stream = stream
        self.text = stream.read(2 * MAX_CHARACTERS)
        self.position = 0
        self._line = 1  # of `position`

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def move_to(self, position: int) -> None:
        self._line += self.text.count("\n", self.position, position)
        self.position = position

    def find(self, pattern: re.Pattern[str]) -> str:
        """Moves to the next character that matches and returns it, or "" at the end of the document."""
        gap = Gap()
        while True:
            match = pattern.search(self.text, self.position)
            self.move_to(match.start() if match else len(self.text))
            if not self._refill():
                return match[0] if match else ""
            gap.add(MAX_CHARACTERS, self.place)

    def _refill(self) -> bool:
        """Reads on if a whole row might not be in view. Returns whether there was more to read."""
        if len(self.text) - self.position > MAX_CHARACTERS:
            return False
        more = self._stream.read(MAX_CHARACTERS)
        if not more:
            return False
        self.text = self.text[self.position :] + more
        self.position = 0
        return True

    def decode(self) -> Any:
        """Parses the value at the position, and moves past it."""
        try:
            value, end = _DECODER.raw_decode(self.text, self.position)
        except (ValueError, RecursionError) as error:
            error_position = getattr(error, "pos", self.position)
            is_full = len(self.text) - self.position > MAX_CHARACTERS
            # The error of a value that the window cuts short lies a few characters back, or at its opening quote.
            ran_out = error_position - self.position > MAX_CHARACTERS - 8 or "Unterminated" in str(error)
            if is_full and ran_out:
                raise InputError(f"{self.place}: {TOO_LARGE}") from None
            self.move_to(error_position)
            raise InputError(f"{self.place}: {_reason(error)}") from None
        self.move_to(end)
        return value


def _read_document(name: str, text: TextIO) -> Iterator[Row]:
    """Yields an array's items, or a series of objects. A syntax error is fatal, since it hides the next row's start."""
    window = _Window(name, text)
    in_array = window.text.lstrip().startswith("[")
    if in_array:
        window.move_to(window.text.index("[") + 1)
    row_start = _ROW_START_IN_ARRAY if in_array else _ROW_START
    number = 0
    while character := window.find(row_start):
        if in_array and character == "]":
            window.move_to(window.position + 1)
            if window.find(_ROW_START):
                raise InputError(f"{window.place}: more text follows the array; each row should be an object")
            return
        number += 1
        place = f"{window.place} (row {number})"
        yield Row(place, within_limits(window.decode()))
    if in_array:
        raise InputError(f"{name}: the array is never closed, so the file may be cut short")


def read_json(name: str, text: TextIO, start: str) -> Iterator[Row]:
    """Yields the rows of any of the three forms. `start` is the text's beginning, which tells them apart."""
    if _DOCUMENT_START.match(start):
        return _read_document(name, text)
    return _read_lines(name, text)
