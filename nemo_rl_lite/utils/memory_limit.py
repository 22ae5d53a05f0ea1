"""Runs a generator in a child process that is stopped if it takes too much memory.

It is for native decoders, which allocate whatever a file asks for. A resource limit would not do: allocators reserve
address space ahead of use, and macOS ignores the limit.
"""

import gc
import os
import signal
from collections.abc import Generator, Iterator
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar

import psutil

Item = TypeVar("Item")
_POLL_SECONDS = 0.005


def _serve(items: Iterator[Any], connection: Connection) -> NoReturn:
    """Sends an item for each request, so that it works only while it is watched. An exception is the last item."""
    try:
        gc.freeze()  # the parent's garbage is not ours to finalize
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops it
        while connection.recv():
            try:
                connection.send(next(items))
            except Exception as error:
                connection.send(error)
    finally:
        os._exit(0)  # the parent's buffers and exit handlers are not ours to run


def _private_bytes(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)  # without the pages of mapped files, where the system tells


def _request(connection: Connection, child: psutil.Process, most_bytes: int) -> Any:
    connection.send(True)
    while not connection.poll(_POLL_SECONDS):
        if _private_bytes(child) > most_bytes:
            raise MemoryError
    return connection.recv()


def with_memory_limit(items: Iterator[Item], limit: int) -> Generator[Item, None, None]:
    """Yields a generator's items, and raises what it raises.

    Raises MemoryError if it takes over `limit` more bytes, and ChildProcessError if it crashes.
    """
    most_bytes = _private_bytes(psutil.Process()) + limit
    ours, theirs = Pipe()
    pid = os.fork()  # a new interpreter would take far longer to start than a small file takes to read
    if not pid:
        ours.close()
        _serve(items, theirs)
    theirs.close()
    child = psutil.Process(pid)
    try:
        while True:
            try:
                item = _request(ours, child, most_bytes)
            except (EOFError, ConnectionError, psutil.NoSuchProcess):
                raise ChildProcessError("the process that was decoding it died") from None
            if isinstance(item, StopIteration):
                return
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        with suppress(psutil.NoSuchProcess, ChildProcessError):
            child.kill()
            os.waitpid(pid, 0)
        ours.close()
