"""Turns a conversation into a group in which the assistant's turns are scored."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from nemo_rl_lite.batch import Group, common_prefix_length
from nemo_rl_lite.data.builder import BuildInput, Built, GroupBuilder
from nemo_rl_lite.data.builtin import BuiltinData, sums
from nemo_rl_lite.data.examples import Text, describe_fields
from nemo_rl_lite.data.readers.rows import BadExample


class _Turn(NamedTuple):
    context: list[int]
    reply: list[int]


def _merge(turns: list[_Turn]) -> Group:
    """Joins turns into one sequence. It starts another wherever the template has rewritten what came before."""
    sequences: list[list[int]] = []
    masks: list[list[bool]] = []
    for context, reply in turns:
        extends_last = bool(sequences) and context[: len(sequences[-1])] == sequences[-1]
        if not extends_last:
            sequences.append([])
            masks.append([])
        masks[-1] += [False] * (len(context) - len(sequences[-1])) + [True] * len(reply)
        sequences[-1] = context + reply
    contexts = [ids[: mask.index(True)] for ids, mask in zip(sequences, masks, strict=True)]
    shared = common_prefix_length(contexts)
    if not shared:
        raise BadExample("the chat template begins its turns with different tokens")
    continuations = [ids[shared:] for ids in sequences]
    return Group(sequences[0][:shared], continuations, [mask[shared:] for mask in masks], separable=True)


@dataclass(frozen=True)
class ConversationBuilder(GroupBuilder):
    last_turn_only: bool = False

    def build(self, given: BuildInput) -> Iterator[Built]:
        group = _merge(self._scored_turns(given))
        notes = []
        if not given.example.replies:
            notes.append("with turns after the last reply, which are left out")
        if len(group.continuations) > 1:
            notes.append("run as several sequences, since the chat template rewrites earlier turns")
        yield Built(group, notes=tuple(notes))

    def _scored_turns(self, given: BuildInput) -> list[_Turn]:
        example = given.example
        if isinstance(example, Text):
            group = given.encode_replies(1)
            return [_Turn(list(group.prompt), list(group.continuations[0]))]
        messages = [*example.context, *example.replies[:1]]
        scored = [
            index
            for index, message in enumerate(messages)
            if index and message["role"] == "assistant" and "weight" not in message
        ]
        if not scored:
            fields = describe_fields(given.row.value)
            raise BadExample(f"has no assistant turn to learn from. {fields}; data.columns.completion names one")
        turns = []
        for index in scored[-1:] if self.last_turn_only else scored:
            context, (reply,) = given.encoder.encode(messages[:index], [messages[index]], example.tools)
            turns.append(_Turn(context, reply))
            if len(context) > given.max_length:  # it is too long already, and each further turn costs more
                break
        return turns

    def builtin_data(self) -> BuiltinData:
        return sums()  # of a pair, the chosen reply is learned
