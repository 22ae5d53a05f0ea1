"""Turns a file's row into the records that the cache stores, noting whatever the user should hear of."""

import base64
import hashlib
import json
import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from nemo_rl_lite.batch import Group
from nemo_rl_lite.data import notes
from nemo_rl_lite.data.builder import BuildInput, Built, GroupBuilder, LeftOut
from nemo_rl_lite.data.chat.encoder import ChatEncoder
from nemo_rl_lite.data.chat.messages import Message, Tools, has_media
from nemo_rl_lite.data.examples import Example, Text, describe_fields, read_example
from nemo_rl_lite.data.formats import Shape, column_value
from nemo_rl_lite.data.readers.rows import BadExample, Row, plain_name
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.redaction import excerpt

SCHEMA = pa.schema(
    {
        "prompt": pa.list_(pa.int32()),
        "continuations": pa.list_(pa.list_(pa.int32())),
        "masks": pa.list_(pa.list_(pa.bool_())),
        "constants": pa.string(),  # as JSON
        "details": pa.large_string(),  # a Prompt's, as JSON
        "prompt_hash": pa.int64(),
        "length": pa.int32(),  # of the longest sequence
    }
)
_FLOAT32_MAX = 3.4e38


@dataclass(frozen=True)
class Recipe:
    """All that decides a row's records, beside the encoder."""

    builder: GroupBuilder
    max_length: int
    columns: dict[Any, str | None] = field(default_factory=dict)
    encoding: str | None = None
    system_prompt: str | None = None
    on_bad_row: Literal["error", "skip"] = "error"
    on_long_row: Literal["drop", "truncate", "error"] = "drop"


@dataclass(frozen=True)
class Prompt:
    """An example whose continuations are yet to be sampled."""

    ids: list[int]
    messages: list[Message]
    tools: Tools
    row: dict[str, Any]  # as the file has it, for rewards
    answer: str | None  # what the built-in rewards compare with
    place: str
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    source: str | None = None  # its name, in a mixture


class Recorded(NamedTuple):
    records: list[dict[str, Any]]  # none for a row that is left out
    notes: dict[str, str]  # what happened, and where


def from_record(record: dict[str, Any]) -> Group | Prompt:
    if record["details"]:
        return Prompt(record["prompt"], **json.loads(record["details"]))
    masks = record["masks"]
    group = Group(record["prompt"], record["continuations"], masks, separable=masks is not None)
    for name, constant in json.loads(record["constants"]).items():
        group = group.with_constants(name, [constant] * len(group.continuations))
    return group


def _as_json_text(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _as_record(built: Built, example: Example | Text) -> dict[str, Any]:
    group = built.group
    details = json.dumps(built.details, default=_as_json_text) if built.details else None
    # The hash keeps validation's prompts apart from training's. A plain text has no prompt but its first token.
    is_plain_text = isinstance(example, Text) and not example.context
    hashed = array("i", group.continuations[0] if is_plain_text else group.prompt)
    # Checkpoints store a digest of this, so its form is fixed.
    identity: Any = group.prompt, group.continuations, group.masks
    if details:  # rewards read the row too
        identity = identity, json.loads(details)["row"]
    if built.constants:
        identity = identity, built.constants
    return {
        "prompt": group.prompt,
        "continuations": group.continuations,
        "masks": group.masks,
        "constants": json.dumps(built.constants),
        "details": details,
        "prompt_hash": int.from_bytes(hashlib.blake2b(hashed, digest_size=8).digest(), signed=True),
        "tokens_digest": hashlib.sha256(repr(identity).encode()).digest(),
        "length": max(group.sequence_lengths, default=len(group.prompt)),
    }


def _truncated(group: Group, limit: int) -> Group | None:
    """Cuts each sequence to the limit. Returns None if no scored token is left."""
    room = limit - len(group.prompt)
    if room <= 0 or not group.continuations:
        return None
    if group.masks is None:
        return Group(group.prompt, [reply[:room] for reply in group.continuations])
    continuations = []
    masks = []
    for ids, mask in zip(group.continuations, group.masks, strict=True):
        scored = [index for index, is_scored in enumerate(mask[:room]) if is_scored]
        if scored:
            continuations.append(ids[: scored[-1] + 1])
            masks.append(mask[: scored[-1] + 1])
    return Group(group.prompt, continuations, masks, separable=True) if continuations else None


def _number(row: dict[str, Any], column: str) -> float:
    value = column_value(row, plain_name(column))
    if value is None:
        raise BadExample(f"field {column!r}: missing or null; expected a number. {describe_fields(row)}")
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) < _FLOAT32_MAX:
        raise BadExample(f"field {column!r}: expected a finite number such as 0.5, got {excerpt(value)}")
    return number


class Recorder:
    def __init__(self, recipe: Recipe, encoder: ChatEncoder) -> None:
        self.recipe = recipe
        self.encoder = encoder

    def record(self, row: Row, shape: Shape | None) -> Recorded:
        recipe = self.recipe
        self.encoder.notes.clear()
        try:
            example = read_example(row.value, shape, recipe.system_prompt)
            assert shape  # or the row would have been refused
            encoder = self.encoder.with_kwargs(example.template_kwargs if isinstance(example, Example) else {})
            all_built = list(recipe.builder.build(BuildInput(example, row, shape, encoder, recipe.max_length)))
            numbers = {column: _number(row.value, column) for column in recipe.builder.numeric_columns}
        except LeftOut as reason:
            return Recorded([], {str(reason): row.place})
        except BadExample as problem:
            if recipe.on_bad_row == "error":
                raise InputError(f"{row.place}: {problem}. data.on_bad_row=skip skips such rows") from None
            return Recorded([], {notes.SKIPPED: f"{row.place}: {problem}"})

        remarks = [*self._remarks(example, row), *self.encoder.notes]
        records = []
        noted = []
        for built in all_built:
            fitted = self._fitted(replace(built, constants=built.constants | numbers), row)
            if fitted is None:
                noted.append(f"dropped as over policy.max_total_sequence_length ({recipe.max_length})")
            else:
                noted += [*remarks, *fitted.notes]
                records.append(_as_record(fitted, example))
        return Recorded(records, dict.fromkeys(noted, row.place))

    def _fitted(self, built: Built, row: Row) -> Built | None:
        """Applies `data.on_long_row`. Returns None for an example that is dropped."""
        limit = self.recipe.max_length
        group = built.group
        if max(group.sequence_lengths, default=len(group.prompt) + 1) <= limit:  # a Prompt needs room for a token
            return built
        if self.recipe.on_long_row == "error":
            raise InputError(f"{row.place}: has more tokens than policy.max_total_sequence_length ({limit})")
        truncated = _truncated(group, limit) if self.recipe.on_long_row == "truncate" else None
        if truncated is None:
            return None
        return replace(built, group=truncated, notes=(*built.notes, f"cut to {limit} tokens, losing the reply's end"))

    def _remarks(self, example: Example | Text, row: Row) -> Iterator[str]:
        used = self.recipe.builder.replies_used
        if isinstance(example, Text):
            turns = [{"role": "assistant", "content": text} for text in example.replies[:used]]
        else:
            turns = [turn for turn in (*example.context, *example.replies[:used]) if "tool_calls" not in turn]
        for role, part in (("user", "prompt"), ("assistant", "reply")):
            if any(turn["role"] == role and not turn["content"].strip() for turn in turns):
                yield f"with an empty {part}"
        if has_media(row.value) or any("has_media" in turn for turn in turns):
            yield notes.MEDIA_LEFT_OUT
