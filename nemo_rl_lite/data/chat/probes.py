"""Made-up messages, whose renderings show what a chat template does."""

from typing import Any

from nemo_rl_lite.data.chat.messages import Message

CALL_ID = "abcdefghi"  # Mistral's templates take only nine letters or digits


def mark(number: int) -> str:
    """Returns a unique word of plain letters, which passes through a template's filters unchanged."""
    return f"zq{number}markqz"


def user(content: str = "a") -> Message:
    return {"role": "user", "content": content}


def reply(content: str = "b", **fields: str) -> Message:
    return {"role": "assistant", "content": content, **fields}


def call(name: str, argument: str, call_id: str | None = CALL_ID) -> dict[str, Any]:
    identity = {"id": call_id} if call_id else {}
    return {**identity, "type": "function", "function": {"name": name, "arguments": {"x": argument}}}


def calling(*calls: dict[str, Any], **fields: str) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": list(calls), **fields}


def result(content: str, name: str = "f") -> Message:
    return {"role": "tool", "name": name, "tool_call_id": CALL_ID, "content": content}


def tool(name: str = "f", description: str = "c") -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "d"}}, "required": ["x"]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
