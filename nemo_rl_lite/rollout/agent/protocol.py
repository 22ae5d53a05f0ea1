"""The requests and the responses of OpenAI's chat-completions API, as far as a trained model can serve them."""

import json
import time
import uuid
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nemo_rl_lite.data.chat.messages import Message, read_messages
from nemo_rl_lite.data.readers.rows import BadExample

MODEL = "policy"  # as it is listed; a request may name any
_Count = Annotated[int, Field(ge=1)]
_Stop = Annotated[str, Field(min_length=1, max_length=1000)]


class ApiError(Exception):
    """A refusal, which the client gets in OpenAI's shape."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Function(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


class _TextFormat(BaseModel):
    type: Literal["text"]


class ChatRequest(BaseModel):
    """The fields that take effect. Constraining the reply is refused, since it would not be the policy's own."""

    model_config = ConfigDict(extra="allow")

    messages: list[dict[str, Any]] = Field(min_length=1)
    model: str = MODEL
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    response_format: _TextFormat | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def tool_schemas(self) -> list[dict[str, Any]] | None:
        return [tool.model_dump() for tool in self.tools or ()] or None


def read_request(body: bytes) -> tuple[ChatRequest, list[Message]]:
    """Returns a request, and its messages as chat templates take them. Raises ApiError if it is malformed."""
    try:
        request = ChatRequest.model_validate_json(body)
        return request, read_messages(request.messages, "messages", role_of_text="user")
    except ValidationError as error:
        problem = error.errors()[0]
        param = str(problem["loc"][0]) if problem["loc"] else None
        raise ApiError(400, f"{param or 'The body'}: {problem['msg']}", param=param) from None
    except BadExample as problem:
        raise ApiError(400, str(problem), param="messages") from None


class Choice(NamedTuple):
    message: Message  # as chat templates take it
    truncated: bool
    prompt_tokens: int
    completion_tokens: int


def _as_sent(message: Message) -> dict[str, Any]:
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"content": message["content"] or None, "tool_calls": calls} if calls else message


def completion_body(request: ChatRequest, choices: list[Choice]) -> dict[str, Any]:
    listed = []
    for index, choice in enumerate(choices):
        reason = "tool_calls" if "tool_calls" in choice.message else "stop"
        finish = {"finish_reason": "length" if choice.truncated else reason, "logprobs": None}
        listed.append({"index": index, "message": _as_sent(choice.message), **finish})
    usage = {
        "prompt_tokens": choices[0].prompt_tokens,
        "completion_tokens": sum(choice.completion_tokens for choice in choices),
    }
    usage["total_tokens"] = sum(usage.values())
    header = {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": "chat.completion", "created": int(time.time())}
    return {**header, "model": request.model, "choices": listed, "usage": usage}


def as_stream(body: dict[str, Any]) -> str:
    """Rewrites a whole completion as a stream of server-sent events, with one chunk."""
    choices = []
    for choice in body["choices"]:
        delta = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
        choices.append({"index": choice["index"], "delta": delta, "finish_reason": choice["finish_reason"]})
    chunk = body | {"object": "chat.completion.chunk", "choices": choices}
    return f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
