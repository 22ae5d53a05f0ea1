"""Tokenizes a conversation in which several replies are scored, each after the context that it has at inference."""

import re
from itertools import pairwise
from typing import NamedTuple

from nemo_rl_lite.data import notes
from nemo_rl_lite.data.chat.encoder import ChatEncoder
from nemo_rl_lite.data.chat.markup import any_of
from nemo_rl_lite.data.chat.messages import Message, Tools
from nemo_rl_lite.data.chat.replies import ReplyWriter
from nemo_rl_lite.data.readers.rows import BadExample


class ScoredSequence(NamedTuple):
    ids: list[int]
    mask: list[bool]

    def extend(self, ids: list[int], is_scored: bool) -> None:
        self.ids.extend(ids)
        self.mask.extend([is_scored] * len(ids))


def _next_role(messages: list[Message], index: int) -> str | None:
    return messages[index + 1]["role"] if index + 1 < len(messages) else None


def _as_in_history(writer: ReplyWriter, reply: str, history: str) -> str | None:
    """Returns the reply as `history` begins with it, where at most its terminator is another. Else returns None."""
    if history.startswith(reply):
        return reply
    terminator = any_of(filter(None, (*writer.markup.terminators, writer.eos)))
    body = terminator.split(reply)[0]
    match = re.compile(rf"({terminator.pattern})\n*").match(history, len(body))
    if not (match and history.startswith(body)):
        return None
    writer.template.notes.append(notes.ENDED_AS_FOLLOWED)
    return history[: match.end()]


def _pieces(writer: ReplyWriter, messages: list[Message], scored: list[int], tools: Tools) -> list[str] | None:
    """Returns the text of each scored reply but the last, and of what lies between them, in turn.

    Each is rendered after the conversation's opening alone, which takes linear time. Returns None if the template
    rewrites a reply once it is history.
    """
    first_reply = next(index for index, message in enumerate(messages) if index and message["role"] == "assistant")
    opening = writer.prompt(messages[:first_reply], tools)
    pieces = []
    for index, next_index in pairwise(scored):
        reply = writer.write(opening, messages[index], _next_role(messages, index))
        later = writer.prompt([*opening.messages, *messages[index:next_index]], tools).text
        history = later.removeprefix(opening.text)
        kept = _as_in_history(writer, reply, history) if later.startswith(opening.text) else None
        if kept is None:
            return None
        pieces += [kept, history[len(kept) :]]
    return pieces


def _as_one_sequence(
    encoder: ChatEncoder, messages: list[Message], scored: list[int], tools: Tools
) -> ScoredSequence | None:
    """Tokenizes the conversation in pieces. Returns None unless they add up to the last reply's own prompt."""
    writer = encoder.writer
    try:
        pieces = _pieces(writer, messages, scored, tools)
    except BadExample:  # perhaps only because turns were left out
        return None
    if pieces is None:
        return None
    first, first_ids = encoder.prompt(messages[: scored[0]], tools)
    sequence = ScoredSequence(first_ids, [False] * len(first_ids))
    for number, (before, piece) in enumerate(pairwise([first.text, *pieces])):
        sequence.extend(encoder.guard.ids_after(before, piece), is_scored=number % 2 == 0)
    last, last_ids = encoder.prompt(messages[: scored[-1]], tools)
    if sequence.ids != last_ids:
        return None
    reply = writer.write(last, messages[scored[-1]], _next_role(messages, scored[-1]))
    sequence.extend(encoder.reply_ids(last.text, last_ids, reply), is_scored=True)
    return sequence


def _turn_by_turn(
    encoder: ChatEncoder, messages: list[Message], scored: list[int], tools: Tools, max_length: int
) -> list[ScoredSequence]:
    """Renders each reply's whole context. A new sequence starts wherever the template has rewritten the last."""
    sequences: list[ScoredSequence] = []
    for index in scored:
        own = encoder.for_replies([messages[index]])
        prompt, prompt_ids = own.prompt(messages[:index], tools)
        reply = own.writer.write(prompt, messages[index], _next_role(messages, index))
        if not sequences or prompt_ids[: len(sequences[-1].ids)] != sequences[-1].ids:
            sequences.append(ScoredSequence([], []))
        sequence = sequences[-1]
        sequence.extend(prompt_ids[len(sequence.ids) :], is_scored=False)
        sequence.extend(encoder.reply_ids(prompt.text, prompt_ids, reply), is_scored=True)
        if len(prompt_ids) > max_length:  # it is too long already, and each further turn costs more
            break
    return sequences


def encode_conversation(
    encoder: ChatEncoder, messages: list[Message], scored: list[int], tools: Tools, max_length: int
) -> list[ScoredSequence]:
    """Tokenizes a conversation, with the assistant's turns at the indices `scored` scored."""
    messages = encoder.escaped(messages)
    tools = encoder.escaping.other(tools)
    for index in scored:
        encoder.writer.check(messages[index], tools)
    if len(scored) > 1:
        noted = len(encoder.notes)
        sequence = _as_one_sequence(encoder, messages, scored, tools)
        if sequence:
            return [sequence]
        del encoder.notes[noted:]
    return _turn_by_turn(encoder, messages, scored, tools, max_length)
