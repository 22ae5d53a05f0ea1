"""Reads the tool calls in a sampled reply, with transformers' response templates.

Few tokenizers have such a template. For the others, we take the first of ours that reads back a call which the chat
template has written.
"""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from nemo_rl_lite.data.chat import probes
from nemo_rl_lite.data.chat.encoder import ChatEncoder
from nemo_rl_lite.data.chat.messages import Tools, reasoning_of
from nemo_rl_lite.data.readers.rows import BadExample
from nemo_rl_lite.utils.errors import InputError, summarize
from nemo_rl_lite.utils.text_files import read_text

KEY = "policy.tokenizer.response_template"
_PREFIX_TOKENS = 32  # of a prompt: enough to hold the header of the reply
_NAME = r"(?P<name>[\w.-]+)"
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_WHOLE = {"type": "function", "function": "{content}"}


def _json_after(opening: str, closing: str, **options: Any) -> dict[str, Any]:
    transform = _NAMED if "<name>" in opening else _WHOLE
    parsing = {"content": "json", "content_args": options, "transform": transform}
    return {"open_pattern": opening, "close_pattern": closing, **parsing}


def _tags_after(opening: str, closing: str, argument: str) -> dict[str, Any]:
    parsing = {"content": "xml-inline", "content_args": {"tag_pattern": argument}, "transform": _NAMED}
    return {"open_pattern": opening, "close_pattern": closing, **parsing}


# Each family's way to write one call.
_CALL_FORMS = (
    _json_after("<tool_call>", "</tool_call>"),  # Hermes, Qwen 2.5 and 3
    _tags_after(  # Qwen3.5, Qwen3-Coder, Nemotron
        rf"<tool_call>\s*<function={_NAME}>",
        "</tool_call>",
        r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    _tags_after(  # GLM
        rf"<tool_call>{_NAME}(?=\s*<)",
        "</tool_call>",
        r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    _json_after(
        rf'(?:<\|python_tag\|>)?\{{\s*"name":\s*"{_NAME}",\s*"parameters":', r"\}\s*(?:<\|\w+\|>)?\Z"
    ),  # Llama 3
    _json_after(
        rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]", r"(?<=\})\s*(?=\[TOOL_CALLS\]|</s>|\Z)"
    ),  # Mistral
    _json_after(  # Gemma 4
        rf"<\|tool_call>call:{_NAME}(?=\{{)", r"<tool_call\|>", unquoted_keys=True, string_delims=[['<|"|>', '<|"|>']]
    ),
)
_GPT_OSS = {  # whose text has a channel too
    "start_anchor_pattern": r"\A.*\Z",
    "fields": {
        "reasoning_content": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        "content": {"open": "<|channel|>final<|message|>", "close": "<|return|>"},
        "tool_calls": _json_after(rf"to=functions\.{_NAME}[^{{]*?<\|message\|>", r"<\|call\|>") | {"repeats": True},
    },
}


class ParsedReply(NamedTuple):
    content: str  # without the reasoning and the calls
    reasoning: str
    calls: list[dict[str, Any]]  # in the form that chat templates take
    problem: str | None = None  # why it holds a call that cannot be read


def _our_template(encoder: ChatEncoder, call_form: dict[str, Any] | None) -> dict[str, Any]:
    fields: dict[str, Any] = {"content": {"repeats": True, "join": "", "content_args": {"strip": False}}}
    if call_form:
        fields["tool_calls"] = call_form | {"repeats": True}
    tags = encoder.writer.tags
    opened = ""
    if tags:
        fields["reasoning_content"] = {"open": tags.opening, "close": tags.closing}
        opened = rf"(?:{re.escape(tags.opening)}\s*)?"
    return {"start_anchor_pattern": rf"\A.*?(?={opened}\Z)", "fields": fields}  # of a prompt, only an open block counts


def _checked_call(call: Any) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("a call needs a name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments must be an object")
    json.dumps([function["name"], arguments], ensure_ascii=False).encode()  # JSON may hold half a surrogate pair
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


class ReplyParser:
    """Splits a reply into its text, its reasoning and its calls. `reads_calls` says whether it knows their form."""

    def __init__(self, encoder: ChatEncoder, template_file: str | None) -> None:
        self._encoder = encoder
        if template_file:
            candidates = [self._read(template_file)]
        else:
            own = getattr(encoder.tokenizer, "response_template", None)
            candidates = [*filter(None, [own]), *(_our_template(encoder, form) for form in _CALL_FORMS), _GPT_OSS]
        fitting = next(filter(self._reads_back_a_call, candidates), None)
        if template_file and not fitting:
            raise InputError(f"{KEY}: {template_file} does not read back a tool call that the chat template writes")
        self.reads_calls = fitting is not None
        self._template = fitting or _our_template(encoder, None)

    @staticmethod
    def _read(file: str) -> Any:
        try:
            return json.loads(read_text(Path(file).expanduser()))
        except ValueError as error:
            raise InputError(f"{KEY}: {file} is not JSON: {summarize(error)}") from None

    def _reads_back_a_call(self, template: dict[str, Any]) -> bool:
        tools = [probes.tool()]
        call = probes.call("f", probes.mark(0))
        try:
            prompt, (reply,) = self._encoder.encode([probes.user()], [probes.calling(call)], tools)
        except BadExample:
            return False
        finally:
            self._encoder.notes.clear()
        stops = [index for index, token in enumerate(reply) if token in self._encoder.stop_ids]
        reply = reply[: stops[0] + 1] if stops else reply  # as it would be sampled, with no line end after that
        parsed = self._parse(template, prompt, self._encoder.reply_text(reply), reply[-1], tools)
        return [one["function"] for one in parsed.calls] == [call["function"]]

    def parse(self, prompt: Any, text: str, last_token: int, tools: Tools) -> ParsedReply:
        """Parses a reply's text, which lacks its stop token. `prompt` holds the ids that came before it."""
        return self._parse(self._template, prompt, text, last_token, tools)

    def _parse(self, template: dict[str, Any], prompt: Any, text: str, last_token: int, tools: Tools) -> ParsedReply:
        encoder = self._encoder
        terminator = encoder.decode([last_token]) if last_token in encoder.stop_ids else ""
        prefix = encoder.decode(prompt[-_PREFIX_TOKENS:])
        try:
            message = encoder.tokenizer.parse_response(text + terminator, template, prefix=prefix, tools=tools)
            calls = [_checked_call(call) for call in message.get("tool_calls", ())]
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            return ParsedReply(text, "", [], problem=summarize(error.__cause__ or error))
        texts = (message.get("content", ""), reasoning_of(message))
        content, reasoning = (str(part).removesuffix(terminator).strip() for part in texts)
        return ParsedReply(content, reasoning, calls)

    def require_calls(self, key: str) -> None:
        """Raises InputError if the model's calls cannot be read."""
        if not self.reads_calls:
            raise InputError(
                f"{key}: the chat template writes no tool calls, or in a form that no known response template reads. "
                f"policy.tokenizer.chat_template sets another, and {KEY} a template for this form"
            )
