"""Turns a row into what an algorithm trains on, noting whatever the user should hear of."""

import base64
import hashlib
import json
import os
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import pyarrow as pa

from nemo_rl_lite.batch import Group
from nemo_rl_lite.data.chat.encoder import ChatEncoder, Tools
from nemo_rl_lite.data.chat.messages import Message
from nemo_rl_lite.data.examples import Example, Text, describe_fields, read_example
from nemo_rl_lite.data.formats import Shape
from nemo_rl_lite.data.readers.rows import BadExample, Row
from nemo_rl_lite.utils.errors import InputError

SCHEMA = pa.schema(
    {
        "prompt": pa.list_(pa.int32()),
        "continuations": pa.list_(pa.list_(pa.int32())),
        "masks": pa.list_(pa.list_(pa.bool_())),
        "details": pa.large_string(),  # GRPO's, as JSON
        "prompt_hash": pa.int64(),
        "length": pa.int32(),  # of the longest sequence
    }
)


@dataclass(frozen=True)
class Recipe:
    """All that decides a row's record, beside the encoder."""

    algorithm: str
    max_length: int
    columns: dict[Any, str | None] = field(default_factory=dict)
    encoding: str | None = None
    system_prompt: str | None = None
    on_bad_row: Literal["error", "skip"] = "error"
    on_long_row: Literal["drop", "truncate", "error"] = "drop"
    last_turn_only: bool = False  # in SFT
    needs_answers: bool = False  # in GRPO


@dataclass(frozen=True)
class Prompt:
    """A row for GRPO."""

    ids: list[int]
    messages: list[Message]
    tools: Tools
    row: dict[str, Any]  # as the file has it, for rewards
    answer: str | None  # what the built-in rewards compare with
    place: str


def from_record(record: dict[str, Any]) -> Group | Prompt:
    if record["details"]:
        return Prompt(record["prompt"], **json.loads(record["details"]))
    return Group(record["prompt"], record["continuations"], record["masks"], separable=record["masks"] is not None)


def _as_json_text(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _merged(turns: Sequence[tuple[list[int], list[int]]]) -> Group:
    """Each (context, reply) extends the sequence before it, or starts another if the template has rewritten that."""
    sequences: list[tuple[list[int], list[bool]]] = []
    for context, reply in turns:
        ids, mask = sequences.pop() if sequences and context[: len(sequences[-1][0])] == sequences[-1][0] else ([], [])
        sequences.append((context + reply, mask + [False] * (len(context) - len(ids)) + [True] * len(reply)))
    shared = len(os.path.commonprefix([ids[: mask.index(True)] for ids, mask in sequences]))  # noqa: RUF071
    if not shared:
        raise BadExample("the chat template begins its turns with different tokens")
    continuations, masks = ([part[shared:] for part in parts] for parts in zip(*sequences, strict=True))
    return Group(sequences[0][0][:shared], continuations, masks, separable=True)


def _cut(group: Group, limit: int) -> Group | None:
    """None if no scored token is left."""
    room = max(0, limit - len(group.prompt))
    if group.masks is None:
        return (
            Group(group.prompt, [reply[:room] for reply in group.continuations])
            if room and group.continuations
            else None
        )
    ends = [max((n + 1 for n, scored in enumerate(mask[:room]) if scored), default=0) for mask in group.masks]
    kept = [
        (ids[:end], mask[:end]) for ids, mask, end in zip(group.continuations, group.masks, ends, strict=True) if end
    ]
    return Group(group.prompt, [ids for ids, _ in kept], [mask for _, mask in kept], separable=True) if kept else None


class Recorder:
    def __init__(self, recipe: Recipe, encoder: ChatEncoder) -> None:
        self.recipe, self.encoder = recipe, encoder

    def record(self, row: Row, shape: Shape | None) -> tuple[dict[str, Any] | None, list[tuple[str, str]]]:
        """The record, or None for a row that is left out, and notes as (what happened, where)."""
        recipe, limit, appended = self.recipe, self.recipe.max_length, self.encoder.appended_eos
        try:
            example = read_example(row.value, shape, recipe.system_prompt)
            group, details = self._encode(example, row)
        except BadExample as problem:
            if recipe.on_bad_row == "error":
                raise InputError(f"{row.place}: {problem}. data.on_bad_row=skip skips such rows") from None
            return None, [("skipped as bad", f"{row.place}: {problem}")]

        notes = list(self._remarks(example, group))
        if self.encoder.appended_eos > appended:
            notes.append("given an EOS, since the chat template ends no reply with a special token")
        if max(group.sequence_lengths, default=len(group.prompt) + 1) > limit:  # a GRPO prompt needs room for a token
            if recipe.on_long_row == "error":
                raise InputError(f"{row.place}: has more tokens than policy.max_total_sequence_length ({limit})")
            if recipe.on_long_row == "drop" or (cut := _cut(group, limit)) is None:
                return None, [(f"dropped as over policy.max_total_sequence_length ({limit})", row.place)]
            group, notes = cut, [*notes, f"cut to {limit} tokens, losing the reply's end"]
        # What tells rows apart for validation. A plain text has no prompt but its first token.
        known_by = group.continuations[0] if isinstance(example, Text) and not example.context else group.prompt
        identity: Any = group.prompt, group.continuations, group.masks
        if details:  # GRPO's rewards read the row too
            identity = identity, json.loads(details)["row"]
        record = {
            "prompt": group.prompt,
            "continuations": group.continuations,
            "masks": group.masks,
            "details": details,
            "prompt_hash": int.from_bytes(hashlib.blake2b(array("i", known_by), digest_size=8).digest(), signed=True),
            "tokens_digest": hashlib.sha256(repr(identity).encode()).digest(),
            "length": max(group.sequence_lengths, default=len(group.prompt)),
        }
        return record, [(note, row.place) for note in notes]

    def _encode(self, example: Example | Text, row: Row) -> tuple[Group, str | None]:
        if self.recipe.algorithm == "grpo":
            return self._prompt(example, row)
        if self.recipe.algorithm == "sft":
            return _merged(self._scored_turns(example, row)), None
        if isinstance(example, Text):
            return Group(*self.encoder.encode_text(example.context, example.replies)), None
        return Group(*self.encoder.encode(example.context, example.replies, example.tools)), None

    def _prompt(self, example: Example | Text, row: Row) -> tuple[Group, str]:
        if isinstance(example, Text):
            raise BadExample(f"GRPO needs a prompt. {describe_fields(row.value)}; data.columns.prompt says which it is")
        answer = example.answer if example.answer is not None else next((r["content"] for r in example.replies), None)
        if self.recipe.needs_answers and not (answer or "").strip():
            raise BadExample(
                "field 'answer': missing or empty; the rewards math and exact_match compare with it. "
                f"{describe_fields(row.value)}; data.columns.answer names another, and grpo.rewards other rewards"
            )
        details = {"messages": example.context, "tools": example.tools, "row": row.value, "answer": answer}
        ids = self.encoder.prompt_ids(example.context, example.tools)
        return Group(ids, []), json.dumps(details | {"place": row.place}, default=_as_json_text)

    def _scored_turns(self, example: Example | Text, row: Row) -> list[tuple[list[int], list[int]]]:
        if isinstance(example, Text):
            prompt, (reply,) = self.encoder.encode_text(example.context, example.replies[:1])
            if len(prompt) + len(reply) < 2:
                raise BadExample("has no text")
            return [(prompt, reply) if prompt else (reply[:1], reply[1:])]  # nothing predicts the first token
        messages = [*example.context, *example.replies[:1]]
        scored = [
            n for n, message in enumerate(messages) if n and message["role"] == "assistant" and "weight" not in message
        ]
        if not scored:
            raise BadExample(
                f"has no assistant turn to learn from. {describe_fields(row.value)}; data.columns.completion names one"
            )
        turns = []
        for n in scored[-1:] if self.recipe.last_turn_only else scored:
            prompt, (reply,) = self.encoder.encode(messages[:n], [messages[n]], example.tools)
            turns.append((prompt, reply))
            if len(prompt) > self.recipe.max_length:  # it is too long already, and each further turn costs more
                break
        return turns

    def _remarks(self, example: Example | Text, group: Group) -> Iterator[str]:
        algorithm = self.recipe.algorithm
        replies = example.replies[: {"dpo": 2, "sft": 1, "grpo": 0}[algorithm]]
        if isinstance(example, Text):
            said = [("assistant", text) for text in example.replies[: len(replies)]]
        else:
            turns = [*example.context, *example.replies[: len(replies)]]
            said = [(turn["role"], turn["content"]) for turn in turns if "tool_calls" not in turn]
        for role, part in (("user", "prompt"), ("assistant", "reply")):
            if any(speaker == role and not text.strip() for speaker, text in said):
                yield f"with an empty {part}"
        if self.encoder.holds_special_text([example.context, replies]):
            yield "with a special token's text, which stays text"
        if algorithm == "dpo" and group.continuations[0] == group.continuations[1]:
            yield "with identical replies, which show no preference"
        if algorithm == "sft" and not replies:
            yield "with turns after the last reply, which are left out"
        if algorithm == "sft" and len(group.continuations) > 1:
            yield "run as several sequences, since the chat template rewrites earlier turns"
