"""Runs one worker in the driver's process, for `cluster.launcher=local`."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from nemo_rl_lite.cluster.group import Call, Worker, WorkerGroup
from nemo_rl_lite.config.schema import ClusterConfig
from nemo_rl_lite.utils.compat.torch import is_out_of_memory
from nemo_rl_lite.utils.environment import SINGLE_NODE_ENV, environment
from nemo_rl_lite.utils.errors import OUT_OF_MEMORY, InputError, RunError, summarize
from nemo_rl_lite.utils.terminal import say
from nemo_rl_lite.workers.refit import RefitWorker


class LocalGroup(WorkerGroup[Worker]):
    def __init__(self, worker: Worker, on_gpus: bool) -> None:
        self.worker = worker
        self.size = 1
        self.per_node = 1
        self.on_gpus = on_gpus

    def member(self, rank: int) -> "LocalGroup[Worker]":
        return self

    def start(self, call: Call) -> Callable[[], list[Any]]:
        function = getattr(type(self.worker), call.function.__name__) if call.is_method else call.function
        try:
            result = function(self.worker, *call.args[0], **call.kwargs)
        except Exception as error:
            if is_out_of_memory(error):
                raise RunError(f"the worker failed: {summarize(error)}. {OUT_OF_MEMORY}") from None
            raise
        return lambda: [result]


@contextmanager
def local_workers(config: ClusterConfig) -> Iterator[LocalGroup[RefitWorker]]:
    found = torch.cuda.device_count()
    if config.gpus_per_node and not found:
        raise InputError(f"cluster.gpus_per_node asks for {config.gpus_per_node} GPU, but this machine has 0")
    on_gpu = found > 0 and config.gpus_per_node != 0
    device = f"the first of {found} GPUs" if on_gpu else "the CPU"
    say(f"Workers: 1 in this process, on {device}")
    worker = RefitWorker()
    with tempfile.TemporaryDirectory() as folder, environment(SINGLE_NODE_ENV):
        worker.connect(0, 1, f"file://{folder}/rendezvous", "cuda" if on_gpu else "cpu")
        try:
            yield LocalGroup(worker, on_gpu)
        finally:
            worker.disconnect()
