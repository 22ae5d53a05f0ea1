"""Calls rewards and environments under a time limit."""

import asyncio
import functools
import inspect
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from nemo_rl_lite.utils.errors import InputError, RunError
from nemo_rl_lite.utils.user_code import describe_failure

MAX_CONCURRENT = 64  # calls of an async function
TIMED_OUT = object()


class _OutOfTime(BaseException):
    """Not an Exception, so that the function's own handlers let it pass."""


def _call_within(seconds: float, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """A signal ends it, since a thread cannot be stopped. That repeats, in case the function swallows one."""

    def interrupt(_: int, frame: FrameType | None) -> None:
        if frame and frame.f_code is not _call_within.__code__:  # or else the function has just ended
            raise _OutOfTime

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds, 0.1)
    try:
        return function(*arguments)
    except _OutOfTime:
        return TIMED_OUT
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@functools.cache
def _event_loop() -> asyncio.Runner:
    """One for all calls, since a client that a function keeps is bound to the loop that it first ran in."""
    return asyncio.Runner()


@dataclass(frozen=True)
class Function:
    label: str  # such as "the reward checks.py:is_short"
    function: Callable[..., Any]
    seconds: float

    def __post_init__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise InputError(f"{self.label} can be held to its time limit only in the main thread; start the run there")

    def call_all(self, calls: Sequence[tuple[str, tuple[Any, ...]]]) -> list[Any]:
        """Takes each call's row, for messages, and its arguments. One that runs out of time gives TIMED_OUT."""
        results = []
        for place, arguments in calls:
            with self._blaming(place):
                results.append(_call_within(self.seconds, self.function, arguments))
        if any(map(inspect.isawaitable, results)):
            return _event_loop().run(self._await_all([place for place, _ in calls], results))
        return results

    async def _await_all(self, places: list[str], results: list[Any]) -> list[Any]:
        turns = asyncio.Semaphore(MAX_CONCURRENT)

        async def finish(place: str, result: Any) -> Any:
            async with turns:
                try:
                    async with asyncio.timeout(self.seconds):
                        with self._blaming(place):
                            return await result if inspect.isawaitable(result) else result
                except TimeoutError:
                    return TIMED_OUT

        outcomes = await asyncio.gather(*map(finish, places, results), return_exceptions=True)
        if failure := next((outcome for outcome in outcomes if isinstance(outcome, RunError)), None):
            raise failure
        return outcomes

    @contextmanager
    def _blaming(self, place: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise RunError(f"{self.label} failed on {place}: {describe_failure(error, self.function)}") from error
