"""Renders messages with a chat template, after putting them in the form that this template takes."""

import copy
import json
from dataclasses import dataclass, replace
from itertools import product, takewhile
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError
from transformers import PreTrainedTokenizerBase

from nemo_rl_lite.data import notes
from nemo_rl_lite.data.chat import probes
from nemo_rl_lite.data.chat.messages import REASONING_FIELDS, Message, Tools
from nemo_rl_lite.data.chat.probes import mark
from nemo_rl_lite.data.readers.rows import BadExample
from nemo_rl_lite.utils.errors import InputError, summarize


@dataclass(frozen=True)
class Dialect:
    """How the messages that a template takes differ from the standard form."""

    reasoning_fields: tuple[str, ...] = REASONING_FIELDS  # those that it reads
    arguments_as_text: bool = False
    null_beside_calls: bool = False  # it writes a turn's calls only if its content is None
    needs_links: bool = False  # each call needs an id, and each result its call's id and name
    one_system_turn: bool = False
    dumps_tools: bool = False  # it writes any schema whole, so a bare one needs no wrapping


def _joined_system_turns(messages: list[Message]) -> list[Message]:
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    if len(leading) < 2:
        return messages
    content = "\n\n".join(message["content"] for message in leading)
    return [{"role": "system", "content": content}, *messages[len(leading) :]]


def _linked(messages: list[Message]) -> list[Message]:
    """Gives each call an id, and each result the id and the name of the call that it answers."""
    linked = []
    unanswered: list[dict[str, Any]] = []
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [{"id": f"c{index:04}{n:04}"} | call for n, call in enumerate(message["tool_calls"])]
            message = message | {"tool_calls": calls}
            unanswered = list(calls)
        elif message["role"] == "tool" and unanswered:
            call = next((call for call in unanswered if call["id"] == message.get("tool_call_id")), unanswered[0])
            unanswered.remove(call)
            message = {"tool_call_id": call["id"], "name": call["function"]["name"]} | message
        linked.append(message)
    return linked


def _with_calls_for(dialect: Dialect, message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    message = copy.deepcopy(message)
    if dialect.arguments_as_text:
        for call in message["tool_calls"]:
            function = call["function"]
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False, default=str)
    if dialect.null_beside_calls and not message["content"]:
        message["content"] = None
    return message


def _with_reasoning_for(dialect: Dialect, message: Message) -> Message:
    given = [field for field in REASONING_FIELDS if field in message]
    wanted = dialect.reasoning_fields or REASONING_FIELDS[:1]  # some read it only once thinking is switched on
    if not given or given[0] in wanted:
        return message
    return message | {wanted[0]: message[given[0]]}


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    """Wraps a bare schema, as in OpenAI's `functions` or Anthropic's tools, in the standard form."""
    if "name" not in tool or isinstance(tool.get("function"), dict):
        return tool
    renamed = {"input_schema": "parameters", "inputSchema": "parameters"}
    function = {renamed.get(key, key): value for key, value in tool.items() if key != "type" and value is not None}
    function.setdefault("description", "")
    return {"type": "function", "function": function}


class ChatTemplate:
    """A tokenizer's chat template, with its variables. `notes` collects what was done to the messages."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, kwargs: dict[str, Any]) -> None:
        self.kwargs = kwargs
        self.source = str(tokenizer.chat_template)
        self.notes: list[str] = []
        self._tokenizer = tokenizer
        self.dialect = Dialect()
        self._find_dialect()

    def with_kwargs(self, kwargs: dict[str, Any]) -> "ChatTemplate":
        """Returns this template with further variables. The two share their notes."""
        other = copy.copy(self)
        other.kwargs = self.kwargs | kwargs
        return other

    def render(self, messages: list[Message], tools: Tools, is_prompt: bool = False) -> str:
        """Renders a conversation. A prompt ends where the model starts its reply."""
        if tools and not self.dialect.dumps_tools and tools != list(map(_wrapped, tools)):
            self.notes.append(notes.TOOLS_WRAPPED)
            tools = list(map(_wrapped, tools))
        options = {"tools": tools, **self.kwargs} if tools else self.kwargs
        messages = self._adapted(messages)
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=is_prompt, **options
            )
        except (TemplateError, TypeError, ValueError, ArithmeticError, LookupError, AttributeError) as error:
            is_config_error = isinstance(error, TemplateSyntaxError) or "keyword argument" in str(error)
            if is_config_error:
                raise InputError(f"policy.tokenizer: the chat template cannot be used: {summarize(error)}") from None
            raise BadExample(f"the chat template refuses it: {summarize(error)}") from None

    def probe(self, messages: list[Message], tools: Tools = None, is_prompt: bool = False) -> str:
        """Renders a made-up conversation. Returns the empty string if the template refuses it."""
        noted = len(self.notes)
        try:
            return self.render(messages, tools, is_prompt)
        except BadExample:
            return ""
        finally:
            del self.notes[noted:]

    def _adapted(self, messages: list[Message]) -> list[Message]:
        dialect = self.dialect
        joined = _joined_system_turns(messages) if dialect.one_system_turn else messages
        if len(joined) < len(messages):
            self.notes.append(notes.SYSTEM_JOINED)
        adapted = _linked(joined) if dialect.needs_links else joined
        if dialect.arguments_as_text or dialect.null_beside_calls:
            adapted = [_with_calls_for(dialect, message) for message in adapted]
        if adapted != joined:
            self.notes.append(notes.CALLS_ADAPTED)
        return [_with_reasoning_for(dialect, message) for message in adapted]

    def _writes(self, messages: list[Message], *numbers: int) -> bool:
        rendering = self.probe(messages)
        return all(mark(number) in rendering for number in numbers)

    def _reads_reasoning_from(self, field: str) -> bool:
        reasoning = {field: mark(0)}
        replies = probes.reply(**reasoning), probes.calling(probes.call("f", "a"), **reasoning)
        return any(self._writes([probes.user(), reply], 0) for reply in replies)

    def _find_dialect(self) -> None:
        """Departs from the standard form only where the template loses something without that, and not with it."""
        fields = tuple(filter(self._reads_reasoning_from, REASONING_FIELDS))
        self.dialect = Dialect(reasoning_fields=fields, dumps_tools=True)
        written = self.probe([probes.user()], [{"name": mark(0), "input_schema": {"title": mark(1)}}])
        self.dialect = replace(self.dialect, dumps_tools=mark(0) in written and mark(1) in written)

        calls = [probes.user(), probes.calling(probes.call(mark(0), mark(1)))]
        forms = product((False, True), repeat=2)
        changes = [{"arguments_as_text": as_text, "null_beside_calls": null} for as_text, null in forms]
        self._adopt_first(changes, calls, 0, 1)

        for call_id in (None, probes.CALL_ID):
            call = probes.calling(probes.call("f", "a", call_id))
            self._adopt_first(
                [{}, {"needs_links": True}], [probes.user(), call, {"role": "tool", "content": mark(0)}], 0
            )

        systems = [{"role": "system", "content": mark(number)} for number in (0, 1)]
        self._adopt_first([{}, {"one_system_turn": True}], [*systems, probes.user()], 0, 1)

    def _adopt_first(self, changes: list[dict[str, Any]], messages: list[Message], *numbers: int) -> None:
        """Adopts the first change to the dialect with which the template writes these marks, if there is one."""
        before = self.dialect
        for change in changes:
            self.dialect = replace(before, **change)
            if self._writes(messages, *numbers):
                return
        self.dialect = before
