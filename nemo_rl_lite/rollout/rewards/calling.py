"""Calls a reward with the keywords that it takes. Reward workers import this, so it imports nothing heavy."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any


def accepted(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns those of the keyword arguments that a function takes."""
    parameters = inspect.signature(function).parameters
    takes_any = any(one.kind is inspect.Parameter.VAR_KEYWORD for one in parameters.values())
    return {name: value for name, value in arguments.items() if takes_any or name in parameters}


def calling_as_trl(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function of TRL's form, so that it returns its rewards and what it has given to `log_metric`."""

    async def finish(rewards: Awaitable[Any], logged: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return await rewards, logged

    def call(arguments: dict[str, Any]) -> Any:
        logged: dict[str, Any] = {}
        taken = accepted(function, arguments | {"log_metric": logged.__setitem__, "log_extra": lambda *_, **__: None})
        if "completion_ids" in taken:
            taken["completion_ids"] = [ids.tolist() for ids in taken["completion_ids"]]
        rewards = function(**taken)
        return finish(rewards, logged) if inspect.isawaitable(rewards) else (rewards, logged)

    return call
