"""A row as a reader gives it, and the limits on its size."""

import functools
from dataclasses import dataclass
from typing import Any

MAX_CHARACTERS = 4 << 20
MAX_DEPTH = 32
TOO_LARGE = f"is larger than the limit of {MAX_CHARACTERS:,} characters a row"
TOO_DEEP = f"is nested more deeply than the limit of {MAX_DEPTH} levels"


class BadExample(Exception):
    """What is wrong with one row. The caller adds where it is."""


@dataclass(frozen=True)
class Row:
    place: str
    value: Any  # a BadExample where it could not be parsed


class Written(float):
    """A number that remembers how it was written, so that a reply of 1.50 does not become 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text


def within_limits(value: Any) -> Any:
    """The value, or a BadExample in its place."""
    level, size = [value], 0
    for _ in range(MAX_DEPTH + 1):
        size += sum(len(item) if isinstance(item, str | bytes) else 1 for item in level)
        if size > MAX_CHARACTERS:
            return BadExample(TOO_LARGE)
        nested = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := [inner for items in nested for inner in items]):
            return value
    return BadExample(TOO_DEEP)


def size_of(value: Any) -> int:
    """Roughly, in characters."""
    if isinstance(value, dict | list):
        return sum(map(size_of, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 1


def kind_of(value: Any) -> str:
    """For messages."""
    if isinstance(value, bool) or value is None:
        return "null" if value is None else str(value).lower()
    kinds: dict[type, str] = {str: "text", list: "a list" if value else "an empty list", dict: "an object"}
    return kinds.get(type(value), "a number" if isinstance(value, int | float) else type(value).__name__)


@functools.lru_cache(maxsize=1024)
def plain_name(name: Any) -> str:
    """Names of fields and roles match in any letter case and with stray spaces."""
    return "_".join(str(name).replace("\ufeff", "").casefold().split())


def lookup(fields: dict[str, Any], *names: str) -> Any:
    """The value under one of the plain names. Null, and the NaN that pandas writes for it, count as missing."""
    keys = [key for key, value in fields.items() if plain_name(key) in names and value is not None and value == value]
    if len(keys) > 1:
        raise BadExample(f"the fields {keys[0]!r} and {keys[1]!r} mean the same; keep one")
    return fields[keys[0]] if keys else None
