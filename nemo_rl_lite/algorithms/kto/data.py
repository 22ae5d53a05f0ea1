"""Turns a labelled completion into a group of one continuation. A preference pair gives two such groups."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nemo_rl_lite.batch import Group
from nemo_rl_lite.data.builder import BuildInput, Built, GroupBuilder
from nemo_rl_lite.data.builtin import BuiltinData, sums
from nemo_rl_lite.data.chat.messages import read_flag
from nemo_rl_lite.data.examples import describe_fields
from nemo_rl_lite.data.formats import column_value
from nemo_rl_lite.data.readers.rows import BadExample
from nemo_rl_lite.utils.redaction import excerpt

LABEL = "label"  # a key of `Group.values`: 1 for a desirable completion, and 0 for an undesirable one


def is_desirable(group: Group) -> bool:
    return group.values[LABEL][0][0] == 1


def _read_label(given: BuildInput) -> float:
    column = given.shape.columns.get("label", "label")
    value = column_value(given.row.value, column)
    if value is None:
        fields = describe_fields(given.row.value)
        raise BadExample(
            f"field {column!r}: missing or null; expected true or false. {fields}; data.columns.label names another"
        )
    label = read_flag(value)
    if label is None:
        raise BadExample(f"field {column!r}: expected true or false, yes or no, or 1 or 0, got {excerpt(value)}")
    return float(label)


def _labelled(pairs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Keeps one reply of each pair: the chosen and the rejected in turn."""
    rows = []
    for index, pair in enumerate(pairs):
        label = index % 2 == 0
        completion = pair["chosen"] if label else pair["rejected"]
        rows.append({"system": pair["system"], "prompt": pair["prompt"], "completion": completion, "label": label})
    return rows


@dataclass(frozen=True)
class LabelledBuilder(GroupBuilder):
    replies_used = 2
    extra_fields = ("label",)

    def build(self, given: BuildInput) -> Iterator[Built]:
        if not given.example.replies:
            fields = describe_fields(given.row.value)
            raise BadExample(f"has no reply to label. {fields}; data.columns.completion names one")
        group = given.encode_replies(2)
        if len(group.continuations) == 1:
            yield Built(group, {LABEL: _read_label(given)})
            return
        notes = ("split into two examples: the chosen reply as desirable, and the rejected as undesirable",)
        yield Built(group.select([0]), {LABEL: 1.0}, notes=notes)
        yield Built(group.select([1]), {LABEL: 0.0}, notes=notes)

    def builtin_data(self) -> BuiltinData:
        pairs = sums()
        return BuiltinData(_labelled(pairs.train), _labelled(pairs.validation))

    def reply_names(self, group: Group) -> list[str]:
        return ["desirable" if is_desirable(group) else "undesirable"]
