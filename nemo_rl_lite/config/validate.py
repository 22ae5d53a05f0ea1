"""Checks plain values against the schema, and words what is wrong."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from nemo_rl_lite.config.migration import advice
from nemo_rl_lite.utils.errors import InputError

Schema = TypeVar("Schema", bound=BaseModel)


def leaves(values: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The dotted keys and the values at the tips of nested mappings."""
    if isinstance(values, Mapping) and values:
        for key, value in values.items():
            yield from leaves(value, f"{path}.{key}" if path else str(key))
    else:
        yield path, values


def _nearest(key: str, known: list[str]) -> str:
    def likeness(candidate: str) -> float:
        # The last part counts twice, so that a right name in the wrong section is found.
        pairs = (key, candidate), (key.rpartition(".")[2], candidate.rpartition(".")[2])
        return sum(difflib.SequenceMatcher(None, typed.lower(), right).ratio() for typed, right in pairs)

    return max(known, key=likeness)


def _describe(error: ErrorDetails, known: list[str]) -> tuple[str, str]:
    """The key, and what is wrong with it."""
    path = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        key, _ = next(leaves(error["input"], path))
        if found := advice(key):
            return found.partition(";")[2], found  # one line for all keys that have the same advice
        return key, f"unknown key {key}; the nearest is {_nearest(key, known)}"
    if error["type"] == "model_type":
        example = next(key for key in known if key.startswith(path))
        return path, f"{path} is a section, not a value; it holds keys such as {example}"
    reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if isinstance(error["input"], Mapping):
        return path, f"{path}: {reason}" if path else reason
    # pydantic appends the branch of a union to the location, which is no key of ours.
    key = next((key for key in known if f"{path}.".startswith(f"{key}.")), path)
    return key, f"{key}: {reason}, got {error['input']!r}"


def validate(schema: type[Schema], values: Mapping[str, Any]) -> Schema:
    try:
        return schema.model_validate(values)
    except ValidationError as failure:
        known = [key for key, _ in leaves(schema().model_dump())]
        problems = dict(_describe(error, known) for error in failure.errors())  # one line a key
        raise InputError("\n".join(problems.values())) from None
