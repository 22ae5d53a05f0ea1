"""Converts conversations, in the forms that people write them, to the messages that chat templates take.

`field` is always the value's path within its row, for error messages.
"""

import math
import re
from decimal import Decimal
from typing import Any

from nemo_rl_lite.data.readers.json import parse_json
from nemo_rl_lite.data.readers.rows import BadExample, Written, kind_of, lookup, plain_name
from nemo_rl_lite.utils.redaction import excerpt

Message = dict[str, Any]

MAX_MESSAGES = 2000
SHAPE = 'text or a list of {"role", "content"} messages'
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | Decimal) and not isinstance(value, bool)


def read_text_field(value: Any, field: str) -> str:
    """Returns a field as text. A number becomes the text that it was written as."""
    if _is_number(value) and value not in (math.inf, -math.inf):
        return value.text if isinstance(value, Written) else str(value)
    if not isinstance(value, str):
        raise BadExample(f"field {field!r}: expected text, got {kind_of(value)}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise BadExample(f"field {field!r}: holds half of a UTF-16 surrogate pair, which is not text") from None
    return value


def decoded(value: Any, field: str) -> Any:
    """Parses a structured field if it is JSON text, as it often is in tables. Blank text becomes None."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    parsed = parse_json(value)
    if isinstance(parsed, BadExample):
        raise BadExample(f"field {field!r}: {parsed}")
    return parsed


def _content(value: Any, field: str) -> str:
    """Reads a message's content: text, or a list of text parts."""
    if not isinstance(value, list):
        return read_text_field(value, field)
    texts = []
    for index, part in enumerate(value):
        if isinstance(part, dict):
            kind = lookup(part, "type")
            if kind not in (None, "text", "input_text", "output_text"):
                raise BadExample(
                    f"field '{field}[{index}]': is a part of type {excerpt(kind)}, and only text can be trained on"
                )
            part = lookup(part, "text")
        texts.append(read_text_field(part, f"{field}[{index}].text"))
    return "".join(texts)


def _tool_call(call: Any, field: str) -> dict[str, Any]:
    """Converts a call, with or without its "function" wrapper, to the form that templates take."""
    function = None
    if isinstance(call, dict):
        function = lookup(call, "function") or call
    if not isinstance(function, dict):
        raise BadExample(f'field {field!r}: expected {{"function": {{"name", "arguments"}}}}, got {kind_of(call)}')
    name = read_text_field(lookup(function, "name"), f"{field}.name")
    arguments = decoded(lookup(function, "arguments"), f"{field}.arguments") or {}  # templates take no JSON text
    call_id = {"id": call["id"]} if call.get("id") else {}
    return {**call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _tool_calls(value: Any, field: str) -> list[dict[str, Any]]:
    calls = decoded(value, field)
    if not isinstance(calls, list):
        calls = [calls]
    return [_tool_call(call, f"{field}[{index}]") for index, call in enumerate(calls)]


def _message(value: Any, field: str) -> Message:
    if not isinstance(value, dict):
        raise BadExample(f'field {field!r}: expected a {{"role", "content"}} message, got {kind_of(value)}')
    role = plain_name(read_text_field(lookup(value, "role", "from"), f"{field}.role"))
    if role not in _ROLES:
        raise BadExample(f"field '{field}.role': expected one of {', '.join(_ROLES)}, got {excerpt(role)}")
    content = lookup(value, "content", "value")
    if role == "function_call":  # ShareGPT's form
        return {"role": "assistant", "content": "", "tool_calls": _tool_calls(content, f"{field}.value")}

    calls = lookup(value, "tool_calls", "function_call")
    if calls and content is None:
        content = ""
    message: Message = {"role": _ROLES[role], "content": _content(content, f"{field}.content")}
    if calls:
        message["tool_calls"] = _tool_calls(calls, f"{field}.tool_calls")
    if len(value) > 2:  # most messages have only a role and content, and skip these lookups
        for name in ("name", "tool_call_id", "reasoning_content", "thinking"):
            text = lookup(value, name)
            if text:
                message[name] = read_text_field(text, f"{field}.{name}")
        if lookup(value, "weight") == 0:  # OpenAI's mark for a turn that is not to be trained on
            message["weight"] = 0
    return message


def is_transcript(value: Any) -> bool:
    """Whether a value is a conversation written as "Human: ... Assistant: ..." text."""
    return isinstance(value, str) and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value


def _split_transcript(text: str, is_prompt: bool) -> list[Message]:
    pieces = _SPEAKER.split(text)
    speakers = pieces[1::2]
    contents = pieces[2::2]
    messages = []
    for speaker, content in zip(speakers, contents, strict=True):
        messages.append({"role": _ROLES[speaker.lower()], "content": content})
    if is_prompt and not messages[-1]["content"].strip():
        messages.pop()  # a trailing "Assistant:" only opens the reply
    return messages


def read_messages(value: Any, field: str, role_of_text: str) -> list[Message]:
    """Reads a message, a list of them, or text. Text is one message of `role_of_text`, unless it is a transcript."""
    if isinstance(value, dict):
        return [_message(value, field)]
    if isinstance(value, str) or _is_number(value):
        text = read_text_field(value, field)
        if not is_transcript(text):
            return [{"role": role_of_text, "content": text}]
        value = _split_transcript(text, is_prompt=role_of_text == "user")
    elif not isinstance(value, list) or not value:
        raise BadExample(f"field {field!r}: expected {SHAPE}, got {kind_of(value)}")
    if len(value) > MAX_MESSAGES:
        raise BadExample(f"field {field!r}: has {len(value)} messages, over the limit of {MAX_MESSAGES}")
    return [_message(item, f"{field}[{index}]") for index, item in enumerate(value)]


def read_conversation(value: Any, field: str) -> list[Message]:
    """Reads a whole conversation, which may also be a list of messages as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = decoded(value, field)
    return read_messages(value, field, role_of_text="assistant" if is_transcript(value) else "user")
