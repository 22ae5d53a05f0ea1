"""Reads YAML by the schema's types: keys match in any letter case, and text and numbers stay as they were typed."""

import re
from typing import Any, get_args, get_origin

import yaml
from pydantic import BaseModel

_OCTAL_OR_BASE_60 = re.compile(r"0\d+|\d+(:\d+)+")


def _holds(annotation: Any, kind: type) -> bool:
    """Whether a type is `kind`, or is a union or container of it."""
    if annotation is kind:
        return True
    arguments = get_args(annotation)
    if get_origin(annotation) is dict:
        arguments = arguments[1:]  # only the values count
    return any(_holds(argument, kind) for argument in arguments)


def annotation_of(schema: Any, key: str) -> Any:
    """Returns the type of a dotted key, or None if the schema has no such key."""
    annotation = schema
    for part in key.split("."):
        if get_origin(annotation) is dict:
            return get_args(annotation)[1]
        field = getattr(annotation, "model_fields", {}).get(part)
        if field is None:
            return None
        annotation = field.annotation
    return annotation


def is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def needs_quotes(annotation: Any, typed: str) -> bool:
    """Whether YAML could misread a value: the text 1.50 as 1.5, the text no as False, or the number 010 as 8."""
    if _holds(annotation, str):
        return True
    return _holds(annotation, int) and _OCTAL_OR_BASE_60.fullmatch(typed) is not None


def tidy(node: yaml.Node, annotation: Any) -> yaml.Node:
    """Lowercases the keys that the schema knows, and quotes the values that need it.

    Returns a copy, since an alias may put one node in several places.
    """
    if isinstance(node, yaml.ScalarNode):
        if node.tag.endswith(":null") or not needs_quotes(annotation, node.value):
            return node
        return yaml.ScalarNode("tag:yaml.org,2002:str", node.value, style='"')
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [tidy(item, annotation) for item in node.value])
    pairs = []
    for key, value in node.value:
        name = str(key.value).strip().lower()
        value_annotation = annotation_of(annotation, name)
        if value_annotation not in (None, Any) and isinstance(key, yaml.ScalarNode):
            key = yaml.ScalarNode(key.tag, name)
            value = tidy(value, value_annotation)
        elif is_section(annotation) and key.tag.endswith(":merge"):
            value = tidy(value, annotation)
        pairs.append((key, value))
    return yaml.MappingNode(node.tag, pairs)
