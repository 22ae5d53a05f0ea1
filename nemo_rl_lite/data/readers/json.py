"""Streams rows from JSON Lines, a JSON array, or JSON objects that each span lines."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from nemo_rl_lite.data.readers.rows import MAX_CHARACTERS, TOO_DEEP, TOO_LARGE, BadExample, Row, Written, within_limits
from nemo_rl_lite.utils.errors import InputError

_GAP = re.compile(r"[\s\ufeff]*")  # a byte-order mark too, which joining two files leaves in the middle
_GAP_IN_ARRAY = re.compile(r"[\s,]*")


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        seen: set[str] = set()
        for name, _ in pairs:
            if name in seen:
                raise ValueError(f"the field {name!r} is there twice")
            seen.add(name)
    return fields


_DECODER = json.JSONDecoder(parse_float=Written, object_pairs_hook=_refuse_repeats)


def _reason(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    return TOO_DEEP if isinstance(error, RecursionError) else str(error)


def parse_json(text: str) -> Any:
    """The value, or a BadExample."""
    try:
        return within_limits(_DECODER.decode(text))
    except (ValueError, RecursionError) as error:
        return BadExample(_reason(error))


def _read_lines(name: str, text: TextIO) -> Iterator[Row]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_CHARACTERS:
            yield Row(f"{name}, line {number}", BadExample(TOO_LARGE))
            while line and not line.endswith("\n"):
                line = text.readline(MAX_CHARACTERS)
        elif line := line.strip().removeprefix("\ufeff"):
            yield Row(f"{name}, line {number}", parse_json(line))


def _read_document(name: str, text: TextIO) -> Iterator[Row]:
    """After a syntax error here there is no telling where the next row starts, so none can be skipped."""
    window = text.read(2 * MAX_CHARACTERS)
    in_array = window.lstrip().startswith("[")
    gap, at = (_GAP_IN_ARRAY, window.index("[") + 1) if in_array else (_GAP, 0)
    line, counted, number = 1, 0, 0
    while match := gap.match(window, at):
        at = match.end()
        line, counted = line + window.count("\n", counted, at), at
        if len(window) - at <= MAX_CHARACTERS and (more := text.read(MAX_CHARACTERS)):  # so that a whole row is in view
            window, at, counted = window[at:] + more, 0, 0
            continue
        if at == len(window):
            break
        if in_array and window[at] == "]":
            if window[at + 1 :].strip():
                raise InputError(f"{name}, line {line}: more text follows the array; each row should be an object")
            return
        try:
            value, at = _DECODER.raw_decode(window, at)
        except (ValueError, RecursionError) as error:
            end = getattr(error, "pos", at)
            cut_off = len(window) - at > MAX_CHARACTERS and (
                end - at > MAX_CHARACTERS - 8 or "Unterminated" in str(error)
            )
            line += 0 if cut_off else window.count("\n", at, end)
            raise InputError(f"{name}, line {line}: {TOO_LARGE if cut_off else _reason(error)}") from None
        number += 1
        yield Row(f"{name}, line {line} (row {number})", within_limits(value))
    if in_array:
        raise InputError(f"{name}: the array is never closed, so the file may be cut short")


def read_json(name: str, text: TextIO, start: str) -> Iterator[Row]:
    """`start` is the text's beginning, which tells the kinds apart."""
    is_document = re.match(r"\s*(\[|\{[ \t]*\n)", start)
    return _read_document(name, text) if is_document else _read_lines(name, text)
