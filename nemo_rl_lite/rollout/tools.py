"""Lets the model call typed Python functions. Whatever goes wrong with a call is a result that the model sees."""

import functools
import inspect
import json
from collections.abc import Awaitable, Callable
from typing import Any

import pydantic
from transformers.utils.chat_template_utils import parse_google_format_docstring

from nemo_rl_lite.config.rollout import RolloutSettings
from nemo_rl_lite.data.chat.messages import Message
from nemo_rl_lite.data.chat.parsing import ParsedReply
from nemo_rl_lite.rollout.calls import Calls
from nemo_rl_lite.rollout.episodes import Episode
from nemo_rl_lite.utils.errors import InputError, summarize
from nemo_rl_lite.utils.event_loop import all_of
from nemo_rl_lite.utils.redaction import redacted
from nemo_rl_lite.utils.time_limit import TIMED_OUT
from nemo_rl_lite.utils.user_code import find_function
from nemo_rl_lite.workers.functions import CallFailed

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def _schema(label: str, name: str, function: Any) -> dict[str, Any]:
    """Describes a function as chat templates take it. transformers' own way refuses one with no docstring."""
    for parameter in inspect.signature(function).parameters.values():
        if parameter.annotation is parameter.empty or parameter.kind not in _BY_NAME:
            raise InputError(f"{label}: its parameter {parameter.name} needs a type, and must be one that has a name")
    try:
        found = pydantic.TypeAdapter(function).json_schema()
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation, NameError) as error:
        raise InputError(f"{label}: its parameters have no JSON schema: {summarize(error)}") from None
    description, described, _ = parse_google_format_docstring(inspect.getdoc(function) or "")
    properties = {}
    for key, schema in found["properties"].items():
        properties[key] = {field: value for field, value in schema.items() if field != "title"}
        if key in described:
            properties[key]["description"] = described[key]
    parameters = {"type": "object", "properties": properties}
    parameters |= {field: found[field] for field in ("required", "$defs") if field in found}
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": parameters}}


def tool_schemas(settings: RolloutSettings, section: str) -> list[dict[str, Any]]:
    key = f"{section}.tools"
    schemas = {}
    for text in settings.tools:
        name = text.rpartition(":")[2]
        if name in schemas:
            raise InputError(f"{key}: two are named {name}, and the model could not tell them apart")
        schemas[name] = _schema(f"{key}: {text}", name, find_function("tool", key, text))
    return list(schemas.values())


def _as_text(result: Any) -> str:
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)


async def _awaited_as_text(result: Awaitable[Any]) -> str:
    return _as_text(await result)


def _validating(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that takes the model's arguments, converts them to their types, and gives text."""
    validate = pydantic.validate_call(functools.wraps(function)(lambda **arguments: arguments))

    def call(arguments: dict[str, Any]) -> Any:
        try:
            converted = validate(**arguments)
        except pydantic.ValidationError as error:
            problems = [f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors()]
            raise CallFailed("; ".join(problems)) from None
        result = function(**converted)
        return _awaited_as_text(result) if inspect.isawaitable(result) else _as_text(result)

    return call


class Toolbox:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._functions = {}
        for text in calls.settings.tools:
            function = calls.find("tool", "tools", text)
            self._functions[text.rpartition(":")[2]] = calls.add("tool", "tools", text, function, adapter=_validating)

    async def answer(self, episode: Episode, reply: ParsedReply) -> list[Message]:
        """Runs a reply's calls together, and returns a message for each."""
        if reply.problem:
            episode.tool_calls += 1
            return [{"role": "tool", "content": self._error(episode, f"the call cannot be read: {reply.problem}")}]
        called = [call["function"] for call in reply.calls]
        results = await all_of(self._result(episode, one["name"], one["arguments"]) for one in called)
        texts = [result.encode(errors="replace").decode() for result in results]  # half a surrogate pair is no text
        pairs = zip(called, texts, strict=True)
        return [{"role": "tool", "name": one["name"], "content": result} for one, result in pairs]

    def _error(self, episode: Episode, problem: str) -> str:
        episode.tool_errors += 1
        return f"Error: {redacted(problem)}"

    async def _result(self, episode: Episode, name: str, arguments: dict[str, Any]) -> str:
        episode.tool_calls += 1
        function = self._functions.get(name)
        if function is None:
            return self._error(episode, f"there is no tool {name!r}; there are {', '.join(self._functions)}")
        try:
            result = await self._calls.run(self._calls.call_for(function, episode, arguments))
        except CallFailed as failure:
            return self._error(episode, str(failure))
        if result is TIMED_OUT:
            episode.reward.timeouts += 1
            return self._error(episode, f"{name} took over {function.seconds:g} s")
        return result
