"""Private uses of Hugging Face datasets. Tested with datasets 5.2."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def fingerprint(dataset: Any) -> str:
    """Returns the hash by which datasets itself knows a `Dataset`'s content.

    There is no public accessor, and hashing the table would read all of it at every start.
    """
    return dataset._fingerprint


@contextmanager
def without_download_counts() -> Iterator[None]:
    """Keeps datasets from reporting a load to the hub's download counter.

    The public switch is an environment variable, which is read only on import, and the user may have imported it.
    """
    from datasets import config

    previous = config.HF_UPDATE_DOWNLOAD_COUNTS
    config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        yield
    finally:
        config.HF_UPDATE_DOWNLOAD_COUNTS = previous
