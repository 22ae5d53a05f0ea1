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
TIMED_OUT = object()  # the result of a call that ran out of time
_REPEAT_SECONDS = 0.1


class _OutOfTime(BaseException):
    """Interrupts a call. It is not an Exception, so that the function's own handlers let it pass."""


def can_set_time_limit() -> bool:
    """Whether `call_within` may be used: only the main thread receives signals, and a process has one timer."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    return is_main_thread and signal.getitimer(signal.ITIMER_REAL)[0] == 0


def call_within(seconds: float, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Calls a function, and returns TIMED_OUT if it takes over `seconds`.

    A signal interrupts it, since a thread cannot be stopped. The signal repeats, in case the function swallows one.
    """

    def interrupt(_: int, frame: FrameType | None) -> None:
        if frame and frame.f_code is not call_within.__code__:  # otherwise the function has just returned
            raise _OutOfTime

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds, _REPEAT_SECONDS)
    try:
        return function(*arguments)
    except _OutOfTime:
        return TIMED_OUT
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@functools.cache
def _event_loop() -> asyncio.Runner:
    """Returns the loop that all calls share. A client that a function keeps is bound to the first loop it ran in."""
    return asyncio.Runner()


@dataclass(frozen=True)
class Function:
    """Wraps a reward or an environment, sync or async, with a time limit for each call. Needs the main thread."""

    label: str  # such as "grpo.rewards: checks.py:is_short"
    function: Callable[..., Any]
    seconds: float

    def __post_init__(self) -> None:
        if threading.current_thread() is not threading.main_thread():  # only it receives signals
            raise InputError(
                f"{self.label} needs the main thread to enforce reward_timeout_seconds; start the run there"
            )

    def call_all(self, calls: Sequence[tuple[str, tuple[Any, ...]]]) -> list[Any]:
        """Makes each call and returns the results in order, with TIMED_OUT for any that ran out of time.

        A call is its example's place in the data, for error messages, and its arguments.
        """
        results = []
        for place, arguments in calls:
            with self._naming_failures(place):
                results.append(call_within(self.seconds, self.function, arguments))
        if not any(inspect.isawaitable(result) for result in results):
            return results
        places = [place for place, _ in calls]
        return _event_loop().run(self._await_all(places, results))

    async def _await_all(self, places: list[str], results: list[Any]) -> list[Any]:
        semaphore = asyncio.Semaphore(MAX_CONCURRENT)

        async def finish(place: str, result: Any) -> Any:
            if not inspect.isawaitable(result):
                return result
            async with semaphore:
                try:
                    async with asyncio.timeout(self.seconds):
                        with self._naming_failures(place):
                            return await result
                except TimeoutError:
                    return TIMED_OUT

        pending = [finish(place, result) for place, result in zip(places, results, strict=True)]
        outcomes = await asyncio.gather(*pending, return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, RunError):
                raise outcome
        return outcomes

    @contextmanager
    def _naming_failures(self, place: str) -> Iterator[None]:
        """Turns the function's exception into a RunError that names the function and the example."""
        try:
            yield
        except (Exception, SystemExit) as error:
            raise RunError(f"{self.label} failed on {place}: {describe_failure(error, self.function)}") from error
