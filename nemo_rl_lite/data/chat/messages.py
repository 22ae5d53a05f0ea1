"""Reads turns, in the forms that people write them, into the messages that chat templates take."""

import math
import re
from decimal import Decimal
from typing import Any

from nemo_rl_lite.data.readers.json import parse_json
from nemo_rl_lite.data.readers.rows import BadExample, Written, kind_of, lookup, plain_name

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


def read_text_field(value: Any, field: str) -> str:
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool) and value not in (math.inf, -math.inf):
        return value.text if isinstance(value, Written) else str(value)
    if not isinstance(value, str):
        raise BadExample(f"field {field!r}: expected text, got {kind_of(value)}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise BadExample(f"field {field!r}: holds half of a UTF-16 surrogate pair, which is not text") from None
    return value


def decoded(value: Any, field: str) -> Any:
    """For a field that must be structured, and that tables often hold as JSON text."""
    if isinstance(value, str) and isinstance(value := parse_json(value) if value.strip() else None, BadExample):
        raise BadExample(f"field {field!r}: {value}")
    return value


def _content(value: Any, field: str) -> str:
    if not isinstance(value, list):
        return read_text_field(value, field)
    texts = []
    for index, part in enumerate(value):
        if isinstance(part, dict):
            if (kind := lookup(part, "type")) not in (None, "text", "input_text", "output_text"):
                raise BadExample(
                    f"field '{field}[{index}]': is a part of type {kind!r:.40}, and only text can be trained on"
                )
            part = lookup(part, "text")
        texts.append(read_text_field(part, f"{field}[{index}].text"))
    return "".join(texts)


def _tool_calls(value: Any, field: str) -> list[dict[str, Any]]:
    calls, value = [], decoded(value, field)
    for index, call in enumerate(value if isinstance(value, list) else [value]):
        place = f"{field}[{index}]"
        function = (lookup(call, "function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict):
            raise BadExample(f'field {place!r}: expected {{"function": {{"name", "arguments"}}}}, got {kind_of(call)}')
        name = read_text_field(lookup(function, "name"), f"{place}.name")
        arguments = decoded(lookup(function, "arguments"), f"{place}.arguments") or {}  # templates want no JSON text
        identity = {"id": call["id"]} if call.get("id") else {}
        calls.append({**identity, "type": "function", "function": {"name": name, "arguments": arguments}})
    return calls


def _message(value: Any, field: str) -> Message:
    if not isinstance(value, dict):
        raise BadExample(f'field {field!r}: expected a {{"role", "content"}} message, got {kind_of(value)}')
    role = plain_name(read_text_field(lookup(value, "role", "from"), f"{field}.role"))
    if role not in _ROLES:
        raise BadExample(f"field '{field}.role': expected one of {', '.join(_ROLES)}, got {role[:40]!r}")
    content = lookup(value, "content", "value")
    if role == "function_call":  # ShareGPT's form
        return {"role": "assistant", "content": "", "tool_calls": _tool_calls(content, f"{field}.value")}
    calls = lookup(value, "tool_calls", "function_call")
    message: Message = {
        "role": _ROLES[role],
        "content": "" if calls and content is None else _content(content, f"{field}.content"),
    }
    if len(value) > 2 or calls:
        if calls:
            message["tool_calls"] = _tool_calls(calls, f"{field}.tool_calls")
        for name in ("name", "tool_call_id", "reasoning_content", "thinking"):
            if text := lookup(value, name):
                message[name] = read_text_field(text, f"{field}.{name}")
        if lookup(value, "weight") == 0:  # OpenAI's mark for a turn that is not to be trained on
            message["weight"] = 0
    return message


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value


def _transcript(text: str, is_prompt: bool) -> list[Message]:
    _, *pieces = _SPEAKER.split(text)
    messages = [
        {"role": _ROLES[who.lower()], "content": said} for who, said in zip(pieces[::2], pieces[1::2], strict=True)
    ]
    return messages[:-1] if is_prompt and not messages[-1]["content"].strip() else messages  # it opened the reply


def read_messages(value: Any, field: str, role_of_text: str) -> list[Message]:
    """Text is one turn, unless it is a Human/Assistant transcript."""
    if isinstance(value, dict):
        return [_message(value, field)]
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal | list) or value == []:
        raise BadExample(f"field {field!r}: expected {SHAPE}, got {kind_of(value)}")
    if not isinstance(value, list):
        text = read_text_field(value, field)
        if not is_transcript(text):
            return [{"role": role_of_text, "content": text}]
        value = _transcript(text, is_prompt=role_of_text == "user")
    if len(value) > MAX_MESSAGES:
        raise BadExample(f"field {field!r}: has {len(value)} messages, over the limit of {MAX_MESSAGES}")
    return [_message(item, f"{field}[{index}]") for index, item in enumerate(value)]


def read_conversation(value: Any, field: str) -> list[Message]:
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = decoded(value, field)
    return read_messages(value, field, role_of_text="assistant" if is_transcript(value) else "user")
