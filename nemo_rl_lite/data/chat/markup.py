"""Finds what a chat template uses each of a tokenizer's added tokens for: to frame turns, to call tools, or to stop."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from nemo_rl_lite.data.chat import probes
from nemo_rl_lite.data.chat.messages import Message
from nemo_rl_lite.data.chat.probes import mark
from nemo_rl_lite.data.chat.template import ChatTemplate


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")  # (?!) matches nothing


@dataclass(frozen=True)
class Markup:
    """Tokens are given by their text."""

    framing: frozenset[str]  # they open or close a turn, a tool's result or the list of tools
    calling: frozenset[str]  # a reply writes its calls with them
    terminators: frozenset[str]
    openers: frozenset[str]  # the terminators that are also the start of what follows the reply
    following: dict[str, str]  # where a reply has no terminator of its own, what ends it, by the next turn's role
    history_end: str | None  # closes a reply in the history, if no terminator does
    header_after_reply: str  # some templates open another reply whether or not they are asked to
    call_tail: str | None  # from a call's last argument to its terminator; None if the template writes no calls


class _Reader:
    def __init__(self, template: ChatTemplate, added_tokens: Iterable[str]) -> None:
        self._template = template
        self._pattern = any_of(added_tokens)

    def tokens(self, text: str) -> list[str]:
        return self._pattern.findall(text)

    def has_words(self, text: str) -> bool:
        return bool(self._pattern.sub("", text).strip())

    def between(self, messages: list[Message], first: int, second: int | None = None) -> str | None:
        """Returns the text from one mark to another, or to the end. Returns None if either is not written."""
        rendering = self._template.probe([probes.user(), *messages])
        _, found, rest = rendering.rpartition(mark(first))
        if not found or (second is not None and mark(second) not in rest):
            return None
        return rest if second is None else rest.partition(mark(second))[0]

    def leading_token(self, text: str) -> str:
        """Returns the text through its first token, if only whitespace comes before that."""
        match = self._pattern.search(text)
        return text[: match.end()] if match and not text[: match.start()].strip() else ""


def read_markup(template: ChatTemplate, added_tokens: Iterable[str]) -> Markup:
    reader = _Reader(template, added_tokens)
    reply = probes.reply(mark(0))
    call = probes.calling(probes.call("f", mark(0)))
    at_end = reader.between([reply], 0) or ""
    before_user = reader.between([reply, probes.user(mark(1))], 0, 1) or ""
    after_call = reader.between([call], 0)
    before_result = reader.between([call, probes.result(mark(1))], 0, 1) or ""

    # A token that also parts a reply's reasoning from its answer does not end the reply.
    inner = reader.tokens(reader.between([probes.reply(mark(1), reasoning_content=mark(0))], 0, 1) or "")
    own = [token for token in reader.tokens(at_end) if token not in inner][:1]
    in_history = [token for token in reader.tokens(before_user) if token not in inner][:1]
    following = {}
    header = ""
    if own:
        openers = set(_call_terminator(reader, own[0]))
        after_terminator = at_end.partition(own[0])[2]
        header = after_terminator.lstrip() if reader.has_words(after_terminator) else ""
        terminators = {*own, *in_history, *openers}
    else:
        candidates = {"user": before_user.removeprefix(at_end), "tool": before_result.removeprefix(after_call or "")}
        following = {role: reader.leading_token(text) for role, text in candidates.items()}
        openers = {text.strip() for text in following.values() if text}
        terminators = openers

    call_tail = None if after_call is None else any_of(terminators).split(after_call)[0]
    history_end = None if in_history else next(iter(reader.tokens(before_user)), None)
    plain = template.probe([probes.user(), probes.reply(), probes.user()], is_prompt=True)
    plain += template.probe([{"role": "system", "content": "a"}, probes.user(), probes.reply()])
    with_call = template.probe([probes.user(), call])
    with_result = template.probe([probes.user(), call, probes.result("a")], [probes.tool()], is_prompt=True)
    calling = set(reader.tokens(with_call)) - set(reader.tokens(plain)) - terminators
    framing = {*reader.tokens(plain + with_result), *terminators} - calling
    return Markup(
        frozenset(framing),
        frozenset(calling),
        frozenset(terminators),
        frozenset(openers),
        following,
        history_end,
        header,
        call_tail,
    )


def _call_terminator(reader: _Reader, usual: str) -> list[str]:
    """Returns the token that ends a reply with calls, if that is not the usual terminator."""
    first = probes.call("f", mark(0))
    second = probes.call("f", "a", "bcdefghij")
    ending = reader.between([probes.calling(first, second)], 0) or reader.between([probes.calling(first)], 0) or ""
    tokens = reader.tokens(ending)
    if not tokens or usual in tokens or tokens.count(tokens[-1]) > 1 or not ending.rstrip().endswith(tokens[-1]):
        return []
    return tokens[-1:]
