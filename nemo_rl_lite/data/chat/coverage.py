"""Finds the parts of a conversation that a chat template would silently leave out.

It renders a skeleton: the same turns, with a unique mark in place of each text. Conversations with the same skeleton
share the result.
"""

import functools
import json
import re
from typing import NamedTuple

from nemo_rl_lite.data.chat import probes
from nemo_rl_lite.data.chat.messages import Message, Tools, reasoning_of
from nemo_rl_lite.data.chat.template import ChatTemplate
from nemo_rl_lite.data.readers.rows import BadExample
from nemo_rl_lite.utils.errors import InputError

REASONING = "reasoning"
_BESIDE_CALL = "text beside a tool call"
_MARKS = re.compile(probes.mark(0).replace("0", r"\d+"))


class _Turn(NamedTuple):
    role: str
    has_text: bool
    calls: int
    has_reasoning: bool


_USER = _Turn("user", has_text=True, calls=0, has_reasoning=False)


def _outline(message: Message, with_reasoning: bool) -> _Turn:
    has_reasoning = with_reasoning and bool(reasoning_of(message))
    return _Turn(message["role"], bool(message["content"].strip()), len(message.get("tool_calls", ())), has_reasoning)


class _Skeleton:
    def __init__(self, turns: tuple[_Turn, ...], tools: int) -> None:
        self.parts: dict[str, str] = {}  # what each mark stands for
        self.tools = [probes.tool(self._mark("tools"), self._mark("tools")) for _ in range(tools)]
        self._call_ids: list[str] = []
        self.messages = [self._message(turn) for turn in turns]

    def _mark(self, part: str) -> str:
        mark = probes.mark(len(self.parts))
        self.parts[mark] = part
        return mark

    def _message(self, turn: _Turn) -> Message:
        part = _BESIDE_CALL if turn.calls else f"{turn.role} turns"
        message: Message = {"role": turn.role, "content": self._mark(part) if turn.has_text else ""}
        if turn.has_reasoning:
            message["reasoning_content"] = self._mark(REASONING)
        if turn.calls:
            self._call_ids = [f"c{len(self.parts):04}{index:04}"[-9:] for index in range(turn.calls)]
            parts = ["tool_calls"] + ["several tool calls in one turn"] * (turn.calls - 1)
            pairs = zip(parts, self._call_ids, strict=True)
            message["tool_calls"] = [probes.call(self._mark(p), self._mark(p), call_id) for p, call_id in pairs]
        if turn.role == "tool":
            message |= {"name": "f", "tool_call_id": self._call_ids.pop(0) if self._call_ids else probes.CALL_ID}
        return message


class Coverage:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._missing = functools.lru_cache(maxsize=1024)(self._find_missing)

    def _find_missing(self, turns: tuple[_Turn, ...], tools: int, is_prompt: bool, kwargs: str) -> frozenset[str]:
        skeleton = _Skeleton(turns, tools)
        template = self._template.with_kwargs(json.loads(kwargs))
        rendering = template.probe(skeleton.messages, skeleton.tools, is_prompt)
        if not rendering:  # the real conversation is refused too, with the template's own reason
            return frozenset()
        written = set(_MARKS.findall(rendering.lower()))
        return frozenset(part for mark, part in skeleton.parts.items() if mark not in written)

    def _lookup(self, template: ChatTemplate, turns: list[_Turn], tools: Tools, is_prompt: bool) -> frozenset[str]:
        return self._missing(tuple(turns), len(tools or ()), is_prompt, json.dumps(template.kwargs, default=str))

    def missing_in_reply(self, template: ChatTemplate, reply: Message, tools: Tools) -> frozenset[str]:
        turns = [_USER, _outline(reply, with_reasoning=True)]
        missing = self._lookup(template, turns, tools, is_prompt=False)
        return missing - {"tools", "user turns"}  # those are the prompt's to write

    def missing_in_prompt(self, template: ChatTemplate, context: list[Message], tools: Tools) -> frozenset[str]:
        """Earlier turns' reasoning does not count: the model does not see it at inference either."""
        turns = [_outline(message, with_reasoning=False) for message in context]
        missing = self._lookup(template, turns, tools, is_prompt=True)
        if "user turns" in missing and self._lookup(template, [_USER], None, is_prompt=True):
            raise InputError("policy.tokenizer: the chat template leaves the user's text out")
        if _BESIDE_CALL not in missing:
            return missing
        # gpt-oss takes such text for reasoning: it writes it in the latest turn, and later drops it.
        latest = probes.calling(probes.call("f", "a")) | {"content": "b"}
        return missing if _BESIDE_CALL in self.missing_in_reply(template, latest, tools) else missing - {_BESIDE_CALL}


def refuse_missing(parts: frozenset[str]) -> None:
    if not parts:
        return
    part = "tool_calls" if "tool_calls" in parts else min(parts)
    cure = "policy.tokenizer.chat_template sets another"
    if part == "tools":
        cure = f"data.columns.tools=null drops them, and {cure}"
    raise BadExample(f"has {part}, which the chat template leaves out; {cure}")
