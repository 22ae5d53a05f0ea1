"""Time limits for users' code: in the main thread, in a thread of its own, and on an event loop."""

import asyncio
import ctypes
import enum
import functools
import math
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from types import FrameType
from typing import Any

_SIGNAL = signal.SIGVTALRM  # not SIGALRM, whose timer any library that is called may take for itself
_TICK_SECONDS = 0.05


class Timeout(enum.Enum):
    TIMED_OUT = "timed out"


TIMED_OUT = Timeout.TIMED_OUT  # the result of a call that ran out of time


class _OutOfTime(BaseException):
    """Interrupts a call. It is not an Exception, so that the function's own handlers let it pass."""


class _Watchdog:
    """Interrupts the main thread past a deadline, again and again, in case the function swallows that.

    A thread signals a call that sleeps. A timer of CPU time signals one that computes and never releases the GIL.
    """

    def __init__(self) -> None:
        self.deadline = math.inf
        self.has_fired = False
        self.is_armed = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while self.is_armed.wait():
            time.sleep(_TICK_SECONDS)
            if time.monotonic() > self.deadline:
                signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

    def interrupt(self, _: int, frame: FrameType | None) -> None:
        has_returned = frame is None or frame.f_code is call_within.__code__
        if time.monotonic() > self.deadline and not has_returned:
            self.has_fired = True
            raise _OutOfTime


@functools.cache
def _watchdog(pid: int) -> _Watchdog:
    """Returns this process's watchdog. A forked child has none of its parent's threads."""
    return _Watchdog()


def can_set_time_limit() -> bool:
    """Whether `call_within` may be used: only the main thread receives signals, and limits do not nest."""
    return threading.current_thread() is threading.main_thread() and _watchdog(os.getpid()).deadline == math.inf


def call_within(seconds: float, function: Callable[[], Any]) -> Any:
    """Calls a function in the main thread. Returns TIMED_OUT if it had to be interrupted, whatever it did then."""
    watchdog = _watchdog(os.getpid())
    signal.signal(_SIGNAL, watchdog.interrupt)  # it stays, since a signal may still be on its way afterwards
    signal.setitimer(signal.ITIMER_VIRTUAL, _TICK_SECONDS, _TICK_SECONDS)
    watchdog.is_armed.set()
    watchdog.has_fired = False
    watchdog.deadline = time.monotonic() + seconds
    try:
        result = function()
    except (_OutOfTime, Exception):
        if not watchdog.has_fired:
            raise
    finally:
        watchdog.deadline = math.inf
        watchdog.is_armed.clear()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return TIMED_OUT if watchdog.has_fired else result


class Budget:
    """The time that one call has left on an event loop. It is not charged while other code blocks the loop."""

    _clock = 0.0  # advances only while the loop is responsive, and some call waits
    _waiting = 0
    _is_ticking = False

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.holds = 0  # while there is one, the call is waiting for us, and is not charged
        self.restart()

    def restart(self) -> None:
        self._deadline = Budget._clock + self.seconds

    def charge(self, seconds: float) -> None:
        """Charges time for which the call itself blocked the loop."""
        self._deadline -= seconds

    @property
    def left(self) -> float:
        return self.seconds if self.holds else self._deadline - Budget._clock

    @staticmethod
    def _tick(elapsed: float) -> None:
        Budget._clock += elapsed
        Budget._is_ticking = Budget._waiting > 0
        if Budget._is_ticking:
            asyncio.get_running_loop().call_later(_TICK_SECONDS, Budget._tick, _TICK_SECONDS)

    async def wait_for(self, future: asyncio.Future[Any]) -> Any:
        """Returns the future's result, or cancels it and returns TIMED_OUT. It does not wait for the cancellation."""
        Budget._waiting += 1
        if not Budget._is_ticking:
            Budget._tick(0)
        try:
            while not future.done() and self.left > 0:
                await asyncio.wait([future], timeout=max(self.left, _TICK_SECONDS))
            return future.result() if future.done() else TIMED_OUT
        finally:
            Budget._waiting -= 1
            future.cancel()
            future.add_done_callback(lambda done: done.cancelled() or done.exception())  # or asyncio would log it


async def call_in_thread(budget: Budget, function: Callable[[], Any]) -> Any:
    """Calls a function in a new thread. Past its time, it is interrupted at its next line, and not waited for."""
    outcome: Future[Any] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        return await budget.wait_for(asyncio.wrap_future(outcome))
    finally:
        if not outcome.done():  # a thread ends in silence on SystemExit
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
