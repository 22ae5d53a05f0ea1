"""Turns the first Ctrl-C or SIGTERM into a request, so that the step can end and be saved."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

REPEAT_SECONDS = 1.0  # a wrapper such as make may pass on a signal that this process also got itself


@dataclass
class StopRequest:
    number: int = 0  # of the signal, if one has come
    time: float = 0.0


@contextmanager
def deferring_signals(request: StopRequest) -> Iterator[None]:
    """A second signal does what the first would have."""

    def handle(number: int, frame: FrameType | None) -> None:
        if not request.number:
            request.number, request.time = number, time.monotonic()
            os.write(2, b"\nStopping once this step is done and saved; signal again to stop at once\n")  # takes no lock
        elif time.monotonic() - request.time > REPEAT_SECONDS:
            handler = previous[number]
            (handler if callable(handler) else signal.default_int_handler)(number, frame)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {int(n): signal.signal(n, handle) for n in numbers if signal.getsignal(n) not in (signal.SIG_IGN, None)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
