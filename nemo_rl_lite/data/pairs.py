"""Reads a preference pair out of a row, in the shapes that people write it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nemo_rl_lite.data.files import BadRow

Message = dict[str, str]

_ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
_SHAPE = 'text or a list of {"role", "content"} messages'


@dataclass(frozen=True)
class Pair:
    prompt: list[Message]
    chosen: str
    rejected: str


def _kind(value: Any) -> str:
    kinds = {str: "text", list: "a list" if value else "an empty list", dict: "an object", type(None): "null"}
    return kinds.get(type(value)) or str(value).lower()


def _lookup(fields: dict[str, Any], *names: str) -> Any:
    """The value under one of the names, in any letter case and with any stray spaces."""
    wanted = {name.strip().casefold() for name in names}
    keys = [key for key, value in fields.items() if key.strip().casefold() in wanted and value is not None]
    if len(keys) > 1:
        raise BadRow(f"the fields {keys[0]!r} and {keys[1]!r} mean the same; keep one")
    return fields[keys[0]] if keys else None


def _text(value: Any, field: str) -> str:
    if not isinstance(value, str):
        raise BadRow(f"field {field!r}: expected text, got {_kind(value)}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise BadRow(f"field {field!r}: holds half of a UTF-16 surrogate pair, which is not text") from None
    return value


def _message(value: Any, field: str) -> Message:
    if not isinstance(value, dict):
        raise BadRow(f'field {field!r}: expected a {{"role", "content"}} message, got {_kind(value)}')
    role = _text(_lookup(value, "role", "from"), f"{field}.role")
    if role.strip().lower() not in _ROLES:
        raise BadRow(f"field '{field}.role': expected one of {', '.join(_ROLES)}, got {role[:40]!r}")
    for extra in ("tool_calls", "function_call", "reasoning_content"):
        if _lookup(value, extra):
            raise BadRow(f"field '{field}.{extra}': not supported; a message is a role and its content")
    return {
        "role": _ROLES[role.strip().lower()],
        "content": _text(_lookup(value, "content", "value"), f"{field}.content"),
    }


def _messages(value: Any, field: str, role_of_text: str) -> list[Message]:
    if isinstance(value, str):
        return [{"role": role_of_text, "content": _text(value, field)}]
    if isinstance(value, dict):
        return [_message(value, field)]
    if not isinstance(value, list) or not value:
        raise BadRow(f"field {field!r}: expected {_SHAPE}, got {_kind(value)}")
    return [_message(item, f"{field}[{index}]") for index, item in enumerate(value)]


def parse_pair(row: Any, columns: Mapping[Any, str], system_prompt: str | None) -> Pair:
    """Only the last reply of each side is scored. All that comes before it is the prompt, and must be the same."""
    if isinstance(row, BadRow):
        raise row
    if not isinstance(row, dict):
        raise BadRow(f"expected an object with the fields prompt, chosen and rejected, got {_kind(row)}")
    names = {ours: columns.get(ours, ours) for ours in ("prompt", "chosen", "rejected")}

    def read(ours: str, role_of_text: str) -> list[Message]:
        if (value := _lookup(row, names[ours])) is None:
            raise BadRow(
                f"field {names[ours]!r}: missing or null; expected {_SHAPE}. "
                f"The row has {', '.join(map(repr, list(row)[:12])) or 'no fields'}; data.columns.{ours} names another"
            )
        return _messages(value, names[ours], role_of_text)

    sides = {side: read(side, "assistant") for side in ("chosen", "rejected")}
    for side, messages in sides.items():
        if messages[-1]["role"] != "assistant":
            raise BadRow(
                f"field {names[side]!r}: should end with the assistant's reply, not a {messages[-1]['role']} turn"
            )
    (*history, chosen), (*other_history, rejected) = sides.values()
    if history != other_history:
        raise BadRow(f"fields {names['chosen']!r} and {names['rejected']!r}: differ before their last reply")

    has_prompt = "prompt" in columns or _lookup(row, names["prompt"]) not in (None, [])
    prompt = read("prompt", "user") if has_prompt or not history else []
    if not history or history[0]["role"] == "assistant":
        prompt += history
    elif all(message in history for message in prompt if message["role"] != "system"):  # the sides repeat it
        prompt = [message for message in prompt if message not in history] + history
    else:
        raise BadRow(f"field {names['prompt']!r}: is not the prompt that {names['chosen']!r} begins with")
    if prompt[-1]["role"] == "assistant":
        raise BadRow(f"field {names['prompt']!r}: ends with an assistant turn, so the reply answers nothing")

    system = _lookup(row, "system") or system_prompt
    if system and prompt[0]["role"] != "system":
        prompt.insert(0, {"role": "system", "content": _text(system, "system")})
    return Pair(prompt, chosen["content"], rejected["content"])
