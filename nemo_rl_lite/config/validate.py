"""Validates plain values against the schema, and turns pydantic's errors into one line for each key."""

import copy
import functools
import operator
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from nemo_rl_lite.config.migration import advice
from nemo_rl_lite.config.suggestions import likely_key
from nemo_rl_lite.config.typed import annotation_of
from nemo_rl_lite.utils.errors import InputError

Schema = TypeVar("Schema", bound=BaseModel)


def leaves(values: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Flattens nested mappings to (dotted key, value) pairs."""
    if isinstance(values, Mapping) and values:
        for key, value in values.items():
            yield from leaves(value, f"{path}.{key}" if path else str(key))
    else:
        yield path, values


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes `leaves`."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = copy.deepcopy(value)
    return tree


def keys_of(schema: type[BaseModel]) -> list[str]:
    return [key for key, _ in leaves(schema().model_dump())]


def mark_given(section: BaseModel, keys: Collection[str], path: str = "") -> None:
    """Makes only these keys count as set, so that `model_dump(exclude_unset=True)` gives what the user asked for."""
    for name, value in section:
        key = f"{path}{name}"
        if not any(f"{given}.".startswith(f"{key}.") for given in keys):
            section.model_fields_set.discard(name)
        elif isinstance(value, BaseModel):
            mark_given(value, keys, f"{key}.")


def _describe_unknown(key: str, schema: type[BaseModel]) -> tuple[str, str]:
    known_keys = keys_of(schema)
    section, *inner = re.split(r"\.\d+\.", key, maxsplit=1)
    entry = annotation_of(schema, section) if inner else None
    if entry:  # of a list of sections
        return key, f"unknown key {key}; an entry has {', '.join(get_args(entry)[0].model_fields)}"
    message = advice(key, known_keys)
    if message:
        cure = message.partition(";")[2]
        return cure, message  # keys with the same cure share a line
    likely = likely_key(key, known_keys)
    return key, f"unknown key {key}; " + (f"the nearest is {likely}" if likely else "--help lists the keys")


def _describe(error: ErrorDetails, schema: type[BaseModel]) -> Iterator[tuple[str, str]]:
    """Yields each of an error's subjects, which is usually a key, with its message."""
    path = ".".join(map(str, error["loc"]))
    known_keys = keys_of(schema)
    reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    inner_keys = [key for key in known_keys if key.startswith(f"{path}.")]
    if error["type"] == "extra_forbidden":
        yield from (_describe_unknown(key, schema) for key, _ in leaves(error["input"], path))
    elif error["type"] == "model_type" and inner_keys:
        yield path, f"{path} is a section, not a value; it holds keys such as {inner_keys[0]}"
    elif error["type"] == "model_type":
        yield path, f"{path}: should be a mapping of keys, as in {{data_path:a.jsonl}}, got {error['input']!r}"
    elif isinstance(error["input"], Mapping):
        yield path, f"{path}: {reason}" if path else reason
    else:
        # pydantic appends a union's branch to the location, and that is no part of our key.
        key = next((key for key in known_keys if f"{path}.".startswith(f"{key}.")), path)
        entry = re.match(rf"{re.escape(key)}\.\d+\.\w+", path)
        key = entry[0] if entry else key
        yield key, f"{key}: {reason}, got {error['input']!r}"


def _errors(schema: type[BaseModel], values: Mapping[str, Any]) -> list[ErrorDetails]:
    """Returns the errors in the values, also those that pydantic looks for only once every key is known."""
    try:
        schema.model_validate(values)
    except ValidationError as failure:
        errors = failure.errors()
    else:
        return []
    unknown = [error for error in errors if error["type"] == "extra_forbidden"]
    if not unknown:
        return errors
    known: Any = copy.deepcopy(values)
    for error in unknown:
        *sections, name = error["loc"]
        del functools.reduce(operator.getitem, sections, known)[name]
    return unknown + _errors(schema, known)


def validate(schema: type[Schema], values: Mapping[str, Any]) -> Schema:
    """Builds a config from plain values, or raises an InputError that lists every problem."""
    try:
        return schema.model_validate(values)
    except ValidationError:
        messages = dict(line for error in _errors(schema, values) for line in _describe(error, schema))
        raise InputError("\n".join(messages.values())) from None
