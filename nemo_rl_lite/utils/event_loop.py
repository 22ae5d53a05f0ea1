"""The event loop on which episodes and users' functions run, in the main thread."""

import asyncio
import functools
from collections.abc import Awaitable, Iterable
from typing import Any, TypeVar

from nemo_rl_lite.utils.compat.asyncio import outside_running_loop

Result = TypeVar("Result")


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """Returns the loop that all runs share. A client that a function keeps is bound to the first loop it ran in."""
    return asyncio.new_event_loop()


def run_until(awaitable: Awaitable[Result]) -> Result:
    """Runs the loop, with all its tasks, until this is done."""
    with outside_running_loop():
        return event_loop().run_until_complete(awaitable)


async def cancel_all(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Cancels tasks, and waits until they have cleaned up."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def all_of(awaitables: Iterable[Awaitable[Result]]) -> list[Result]:
    """Runs them together, and returns their results in order. The first error cancels the others, and is raised."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        await cancel_all(tasks)
        raise
