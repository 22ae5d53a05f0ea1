"""asyncio's undocumented API that we use. Tested with the versions of Python that pyproject.toml allows."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def outside_running_loop() -> Iterator[None]:
    """Lets another event loop run in this thread, although one is running, as in Jupyter. That one waits meanwhile."""
    outer = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(outer)
