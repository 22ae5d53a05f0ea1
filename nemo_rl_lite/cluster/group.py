"""A set of workers, wherever they run."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from nemo_rl_lite.config.schema import ClusterConfig
from nemo_rl_lite.utils.errors import OUT_OF_MEMORY, InputError, RunError, summarize
from nemo_rl_lite.utils.terminal import say
from nemo_rl_lite.workers.refit import SourceWorker

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# Workers on one machine need no network, and would otherwise look up its name and listen on it.
SINGLE_NODE_ENV = {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}

# For logger.verbose. Each library is otherwise kept quiet, unless the user has set its variable.
LOG_LEVELS = {"TRANSFORMERS_VERBOSITY": "info", "VLLM_LOGGING_LEVEL": "INFO", "RAY_LOGGER_LEVEL": "info"}


@dataclass(frozen=True)
class Launch:
    """What a run asks of the cluster beside its config."""

    shared_folders: tuple[Path, ...] = ()  # they exist, and every node must be able to read and write them
    restarting: bool = False  # after a lost worker, missing nodes are awaited instead of refused


FIRST_LAUNCH = Launch()


class WorkerGroup(Protocol):
    size: int
    per_node: int  # consecutive ranks share a node
    on_gpus: bool

    def submit(self, method: str, *arguments: Any, each: Sequence[Any] | None = None) -> Callable[[], list[Any]]:
        """Starts a `call`, and returns a function that waits for its results."""

    def call(self, method: str, *arguments: Any, each: Sequence[Any] | None = None) -> list[Any]:
        """Calls a method of every worker and returns the results by rank. `each[rank]` goes before `arguments`."""
        return self.submit(method, *arguments, each=each)()


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    """Sets, for a while, those of the variables that the user has not."""
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch raises a plain RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


class LocalGroup(WorkerGroup):
    def __init__(self, worker: Any, on_gpus: bool) -> None:
        self.worker, self.size, self.per_node, self.on_gpus = worker, 1, 1, on_gpus

    def submit(self, method: str, *arguments: Any, each: Sequence[Any] | None = None) -> Callable[[], list[Any]]:
        try:
            result = getattr(self.worker, method)(*(each or ()), *arguments)
        except Exception as error:
            if is_out_of_memory(error):
                raise RunError(f"the worker failed: {summarize(error)}. {OUT_OF_MEMORY}") from None
            raise
        return lambda: [result]


@contextmanager
def local_workers(config: ClusterConfig) -> Iterator[LocalGroup]:
    found = torch.cuda.device_count()
    if config.gpus_per_node and not found:
        raise InputError(f"cluster.gpus_per_node asks for {config.gpus_per_node} GPU, but this machine has 0")
    on_gpu = found > 0 and config.gpus_per_node != 0
    say(f"Workers: 1 in this process, on {f'the first of {found} GPUs' if on_gpu else 'the CPU'}")
    group = LocalGroup(SourceWorker(), on_gpu)
    with tempfile.TemporaryDirectory() as folder, environment(SINGLE_NODE_ENV):
        group.worker.connect(0, 1, f"file://{folder}/rendezvous", "cuda" if on_gpu else "cpu")
        try:
            yield group
        finally:
            group.worker.disconnect()
