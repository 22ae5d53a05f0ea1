"""Validates plain values against the schema, and turns pydantic's errors into one line for each key."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from nemo_rl_lite.config.migration import advice
from nemo_rl_lite.utils.errors import InputError

Schema = TypeVar("Schema", bound=BaseModel)


def leaves(values: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Flattens nested mappings to (dotted key, value) pairs."""
    if isinstance(values, Mapping) and values:
        for key, value in values.items():
            yield from leaves(value, f"{path}.{key}" if path else str(key))
    else:
        yield path, values


def _similarity(typed: str, known: str) -> float:
    """Compares two dotted keys. The last part counts twice, so that a right name in the wrong section is found."""
    typed = typed.lower()
    whole = difflib.SequenceMatcher(None, typed, known)
    last_part = difflib.SequenceMatcher(None, typed.rpartition(".")[2], known.rpartition(".")[2])
    return whole.ratio() + last_part.ratio()


def _describe_unknown(key: str, known_keys: list[str]) -> tuple[str, str]:
    message = advice(key)
    if message:
        cure = message.partition(";")[2]
        return cure, message  # keys with the same cure share a line
    nearest = max(known_keys, key=lambda known: _similarity(key, known))
    return key, f"unknown key {key}; the nearest is {nearest}"


def _describe(error: ErrorDetails, known_keys: list[str]) -> tuple[str, str]:
    """Returns an error's subject, which is usually its key, and its message."""
    path = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        key, _ = next(leaves(error["input"], path))
        return _describe_unknown(key, known_keys)
    if error["type"] == "model_type":
        first_key = next(key for key in known_keys if key.startswith(path))
        return path, f"{path} is a section, not a value; it holds keys such as {first_key}"
    reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if isinstance(error["input"], Mapping):
        message = f"{path}: {reason}" if path else reason
        return path, message
    # pydantic appends a union's branch to the location, and that is no part of our key.
    key = next((key for key in known_keys if f"{path}.".startswith(f"{key}.")), path)
    return key, f"{key}: {reason}, got {error['input']!r}"


def validate(schema: type[Schema], values: Mapping[str, Any]) -> Schema:
    """Builds a config from plain values, or raises an InputError that lists every problem."""
    try:
        return schema.model_validate(values)
    except ValidationError as failure:
        known_keys = [key for key, _ in leaves(schema().model_dump())]
        messages = {}
        for error in failure.errors():
            subject, message = _describe(error, known_keys)
            messages[subject] = message
        raise InputError("\n".join(messages.values())) from None
