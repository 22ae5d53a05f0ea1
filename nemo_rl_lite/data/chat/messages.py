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
Tools = list[dict[str, Any]] | None

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
MEDIA_FIELDS = ("image", "images", "audio", "audios", "video", "videos", "image_url", "image_path", "audio_path")
_TRAINING_FLAGS = ("weight", "loss", "loss_mask", "loss_weight", "train")
_FLAG_SPELLINGS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
}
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


def read_flag(value: Any) -> bool | None:
    """Reads true or false, yes or no, or 1 or 0. Returns None for anything else."""
    return _FLAG_SPELLINGS.get(str(value).strip().lower())


def reasoning_of(message: Message) -> str:
    return next((message[field] for field in REASONING_FIELDS if field in message), "")


def tool_name(schema: dict[str, Any]) -> str:
    return str((schema.get("function") or schema).get("name", ""))


def has_media(value: dict[str, Any]) -> bool:
    """Tells whether a row or a message has images, audio or video beside its text."""
    return any(plain_name(key) in MEDIA_FIELDS and item not in (None, "", "[]", [], {}) for key, item in value.items())


def _only_item(value: Any, field: str) -> Any:
    """Takes the text out of a list of one, in which some datasets keep an answer."""
    if not (isinstance(value, list) and value and all(isinstance(x, str) or _is_number(x) for x in value)):
        return value
    if len(value) > 1:
        raise BadExample(f"field {field!r}: is a list of {len(value)} texts; data.columns names one, as in {field}.0")
    return value[0]


def read_text_field(value: Any, field: str) -> str:
    """Returns a field as text. A number becomes the text that it was written as."""
    value = _only_item(value, field)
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
            part = lookup(part, "text", "value", "content")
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


def _marks(turn: dict[str, Any], field: str) -> dict[str, Any]:
    """Reads whether a turn is not to be trained on, as OpenAI's `weight`, and whether it has media."""
    marks: dict[str, Any] = {}
    if len(turn) <= 2:
        return marks
    for name in _TRAINING_FLAGS:
        value = lookup(turn, name)
        flag = True if value in (None, "") else read_flag(value)
        if flag is None:
            raise BadExample(f"field '{field}.{name}': expected true or false, or 1 or 0, for the whole turn")
        if not flag:
            marks["weight"] = 0
    if has_media(turn):
        marks["has_media"] = True
    return marks


def _message(value: Any, field: str) -> Message:
    if not isinstance(value, dict):
        raise BadExample(f'field {field!r}: expected a {{"role", "content"}} message, got {kind_of(value)}')
    role = plain_name(read_text_field(lookup(value, "role", "from"), f"{field}.role"))
    if role not in _ROLES:
        raise BadExample(f"field '{field}.role': expected one of {', '.join(_ROLES)}, got {excerpt(role)}")
    content = lookup(value, "content", "value")
    if role == "function_call":  # ShareGPT's form
        return {"role": "assistant", "content": "", "tool_calls": _tool_calls(content, f"{field}.value")} | _marks(
            value, field
        )

    calls = lookup(value, "tool_calls", "function_call")
    if calls and content is None:
        content = ""
    message: Message = {"role": _ROLES[role], "content": _content(content, f"{field}.content")}
    if calls:
        message["tool_calls"] = _tool_calls(calls, f"{field}.tool_calls")
    if len(value) > 2:  # most messages have only a role and content, and skip these lookups
        for name in ("name", "tool_call_id", *REASONING_FIELDS):
            text = lookup(value, name)
            if text:
                message[name] = read_text_field(text, f"{field}.{name}")
    return message | _marks(value, field)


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
    value = _only_item(value, field)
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
