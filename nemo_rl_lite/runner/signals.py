"""Turns the first Ctrl-C or SIGTERM into a request, so that the step can end and be saved."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

REPEAT_SECONDS = 1.0  # a wrapper such as make may pass on a signal that this process also got itself


@dataclass
class StopRequest:
    number: int = 0  # of the signal, if one has come
    time: float = 0.0


@contextmanager
def deferring_signals(request: StopRequest) -> Iterator[None]:
    """Records the first signal in `request`. A second one does what the first would have."""

    def handle(number: int, frame: FrameType | None) -> None:
        if not request.number:
            request.number = number
            request.time = time.monotonic()
            os.write(2, b"\nStopping once this step is done and saved; signal again to stop at once\n")  # takes no lock
        elif time.monotonic() - request.time > REPEAT_SECONDS:
            handler = previous[number]
            if not callable(handler):
                handler = signal.default_int_handler
            handler(number, frame)

    previous: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(stop_signal) not in (signal.SIG_IGN, None):
                previous[stop_signal] = signal.signal(stop_signal, handle)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
