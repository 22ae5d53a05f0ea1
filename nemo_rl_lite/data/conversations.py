"""Turns a conversation into a group in which the assistant's turns are scored."""

from collections.abc import Iterator
from dataclasses import dataclass

from nemo_rl_lite.batch import Group, common_prefix_length
from nemo_rl_lite.config.data import ScoredTurns
from nemo_rl_lite.data import notes
from nemo_rl_lite.data.builder import BuildInput, Built, GroupBuilder, LeftOut
from nemo_rl_lite.data.builtin import BuiltinData, sums
from nemo_rl_lite.data.chat.conversation import ScoredSequence, encode_conversation
from nemo_rl_lite.data.chat.messages import read_flag
from nemo_rl_lite.data.examples import Example, Text, describe_fields
from nemo_rl_lite.data.formats import column_value
from nemo_rl_lite.data.readers.rows import BadExample


def _as_group(sequences: list[ScoredSequence]) -> Group:
    shared = common_prefix_length([ids[: mask.index(True)] for ids, mask in sequences])
    if not shared:
        raise BadExample("the chat template begins its turns with different tokens")
    continuations = [sequence.ids[shared:] for sequence in sequences]
    masks = [sequence.mask[shared:] for sequence in sequences]
    return Group(sequences[0].ids[:shared], continuations, masks, separable=True)


def _is_labelled_false(given: BuildInput) -> bool:
    column = given.shape.columns.get("label")
    if column is None or len(given.example.replies) > 1:
        return False
    label = column_value(given.row.value, column)
    if isinstance(given.example, Text):  # there, 0 and 1 are usually classes
        return str(label).strip().lower() == "false"
    return read_flag(label) is False


@dataclass(frozen=True)
class ConversationBuilder(GroupBuilder):
    extra_fields = ("label",)

    scored_turns: ScoredTurns = "auto"

    def build(self, given: BuildInput) -> Iterator[Built]:
        if _is_labelled_false(given):
            raise LeftOut(notes.LABELLED_FALSE)
        example = given.example
        if isinstance(example, Text):
            group = given.encode_replies(1)
            yield Built(Group(group.prompt, group.continuations, [[True] * group.scored_lengths[0]], separable=True))
            return
        scored, remarks = self._choose_turns(example, given)
        messages = [*example.context, *example.replies[:1]]
        group = _as_group(encode_conversation(given.encoder, messages, scored, example.tools, given.max_length))
        if not example.replies:
            remarks.append("with turns after the last reply, which are left out")
        if len(group.continuations) > 1:
            remarks.append("run as several sequences, since the chat template rewrites earlier turns")
        yield Built(group, notes=tuple(remarks))

    def _choose_turns(self, example: Example, given: BuildInput) -> tuple[list[int], list[str]]:
        """Returns the indices of the turns to score, and notes on those that are passed over."""
        messages = [*example.context, *example.replies[:1]]
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        remarks = []
        if self.scored_turns == "auto" and example.replies_in_prompt:
            turns = [index for number, index in enumerate(turns) if number not in example.replies_in_prompt]
            remarks.append(notes.PROMPT_IS_CONTEXT)
        turns = [index for index in turns if index]  # nothing comes before the first
        if not turns:
            fields = describe_fields(given.row.value)
            raise BadExample(f"has no assistant turn to learn from. {fields}; data.columns.completion names one")
        scored = [index for index in turns if "weight" not in messages[index]]
        if not scored:
            raise LeftOut(notes.ALL_MASKED)
        if len(scored) < len(turns):
            remarks.append(notes.TURN_MASKED)
        return scored[-1:] if self.scored_turns == "last" else scored, remarks

    def builtin_data(self) -> BuiltinData:
        return sums()  # of a pair, the chosen reply is learned
