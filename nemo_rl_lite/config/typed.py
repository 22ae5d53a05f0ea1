"""Reads YAML as its writer meant it: keys in any letter case, and text or numbers exactly as they were typed."""

import re
from typing import Any, get_args, get_origin

import yaml
from pydantic import BaseModel


def _holds(annotation: Any, kind: type) -> bool:
    arguments = get_args(annotation)[1:] if get_origin(annotation) is dict else get_args(annotation)
    return annotation is kind or any(_holds(argument, kind) for argument in arguments)


def annotation_of(schema: Any, key: str) -> Any:
    """The type of a dotted key, or None if the schema has no such key."""
    for part in key.split("."):
        if get_origin(schema) is dict:
            return get_args(schema)[1]
        field = getattr(schema, "model_fields", {}).get(part)
        schema = field and field.annotation
    return schema


def is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def needs_quotes(annotation: Any, typed: str) -> bool:
    """YAML would turn the text 1.50 into 1.5 and no into False, and the number 010 into 8."""
    return _holds(annotation, str) or (_holds(annotation, int) and re.fullmatch(r"0\d+|\d+(:\d+)+", typed) is not None)


def tidy(node: yaml.Node, annotation: Any) -> yaml.Node:
    """A copy, since an alias may put one node in several places."""
    if isinstance(node, yaml.ScalarNode):
        quoted = not node.tag.endswith(":null") and needs_quotes(annotation, node.value)
        return yaml.ScalarNode("tag:yaml.org,2002:str", node.value, style='"') if quoted else node
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [tidy(item, annotation) for item in node.value])
    pairs = []
    for key, value in node.value:
        name = str(key.value).strip().lower()
        if (inner := annotation_of(annotation, name)) not in (None, Any) and isinstance(key, yaml.ScalarNode):
            key, value = yaml.ScalarNode(key.tag, name), tidy(value, inner)
        elif is_section(annotation) and key.tag.endswith(":merge"):
            value = tidy(value, annotation)
        pairs.append((key, value))
    return yaml.MappingNode(node.tag, pairs)
