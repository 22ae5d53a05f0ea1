"""A row of a user's file as the readers yield it, the limits on its size, and how its fields are looked up."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nemo_rl_lite.utils.errors import InputError

MAX_CHARACTERS = 4 << 20
MAX_DEPTH = 32
MAX_GAP = 256 << 20  # characters that are passed over between two rows
SAMPLE_SIZE = 32 << 20
_OVERHEAD = 64  # what a value or a line costs beside its text, in characters
TOO_LARGE = f"is larger than the limit of {MAX_CHARACTERS:,} characters a row"
TOO_DEEP = f"is nested more deeply than the limit of {MAX_DEPTH} levels"


class BadExample(Exception):
    """Says why a row cannot become an example. The caller adds the row's place."""


@dataclass(frozen=True)
class Row:
    place: str  # for messages, such as "a.jsonl, line 3"
    value: Any  # a BadExample if it could not be parsed


class Written(float):
    """A number that remembers how it was written, so that a reply of 1.50 does not become 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text


class Gap:
    """Counts the text that a reader passes over, since a small gzipped file can hold gigabytes of it."""

    def __init__(self) -> None:
        self._size = 0

    def add(self, characters: int, place: str) -> None:
        self._size += max(characters, _OVERHEAD)
        if self._size > MAX_GAP:
            raise InputError(
                f"{place}: the next row does not begin within {MAX_GAP:,} characters or {MAX_GAP // _OVERHEAD:,} "
                "lines; remove the blank or overlong text"
            )

    def close(self) -> None:
        self._size = 0


def within_limits(value: Any) -> Any:
    """Returns the value, or a BadExample if it is too large or too deeply nested."""
    level = [value]  # breadth first, since recursion would overflow on a deep value
    size = 0
    for _ in range(MAX_DEPTH + 1):
        next_level: list[Any] = []
        for item in level:
            size += len(item) if isinstance(item, str | bytes) else 1
            if size > MAX_CHARACTERS:
                return BadExample(TOO_LARGE)
            if isinstance(item, dict):
                next_level.extend(item.values())
            elif isinstance(item, list):
                next_level.extend(item)
        if not next_level:
            return value
        level = next_level
    return BadExample(TOO_DEEP)


def size_of(value: Any) -> int:
    """Estimates the memory that a value takes, in characters."""
    if isinstance(value, dict):
        return _OVERHEAD + sum(len(str(key)) + size_of(item) for key, item in value.items())
    if isinstance(value, list):
        return _OVERHEAD + sum(map(size_of, value))
    return _OVERHEAD + (len(value) if isinstance(value, str | bytes) else 0)


def first_rows(rows: Iterator[Row], count: int) -> list[Row]:
    """Takes `count` rows, or fewer if they would fill too much memory."""
    taken = []
    size = 0
    for row in rows:
        taken.append(row)
        size += size_of(row.value)
        if len(taken) == count or size > SAMPLE_SIZE:
            break
    return taken


def kind_of(value: Any) -> str:
    """Names a value's type, for messages."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return "a number"
    if isinstance(value, str):
        return "text"
    if isinstance(value, list):
        return "a list" if value else "an empty list"
    if isinstance(value, dict):
        return "an object"
    return type(value).__name__


@functools.lru_cache(maxsize=1024)
def plain_name(name: Any) -> str:
    """Normalizes the name of a field or a role, so that letter case and stray spaces do not matter."""
    words = str(name).replace("\ufeff", "").casefold().split()
    return "_".join(words)


def _is_missing(value: Any) -> bool:
    return value is None or value != value  # pandas writes NaN for null


def lookup(fields: dict[str, Any], *names: str) -> Any:
    """Returns the value of the field that has one of these plain names, or None if it is missing, null or NaN."""
    keys = [key for key, value in fields.items() if plain_name(key) in names and not _is_missing(value)]
    if len(keys) > 1:
        raise BadExample(f"the fields {keys[0]!r} and {keys[1]!r} mean the same; keep one")
    return fields[keys[0]] if keys else None
