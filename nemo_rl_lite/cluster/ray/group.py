"""Calls a group of Ray actors, and says which of them failed. Import this only inside a `ray_session`."""

import functools
import re
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from nemo_rl_lite.cluster.group import WorkerGroup, is_out_of_memory
from nemo_rl_lite.cluster.ray.watch import PING_SECONDS, Watch
from nemo_rl_lite.utils.errors import OUT_OF_MEMORY, ReportedError, RunError, WorkerLost, summarize

START_UP_SECONDS = 1800  # on top of the deadline, for imports, downloads and compiling
NODE_LOSS_SECONDS = 20  # within which Ray notices that a node is gone
_START_UP = ("__ray_call__", "connect", "load", "calibrate_fp8", "open_link", "checksums", "restore")
_CUT_OFF = re.compile(r"gloo|NCCL|Dist(Backend|Network|Store)Error|EngineDeadError")


class RayGroup(WorkerGroup):
    def __init__(self, role: str, actors: list[Any], per_node: int, on_gpus: bool, watch: Watch) -> None:
        self.actors, self.size, self.per_node, self.on_gpus = actors, len(actors), per_node, on_gpus
        self.names, self._watch = [f"{role} worker {rank}" for rank in range(self.size)], watch
        self.in_use = threading.Lock()  # Ray must not be shut down under a thread that still calls it
        self._left_behind: list[Any] = []  # the other ranks' calls, after one has failed

    def submit(self, method: str, *arguments: Any, each: Sequence[Any] | None = None) -> Callable[[], list[Any]]:
        with self.in_use:
            self._stop_if_failed()
            if self._left_behind and ray.wait(self._left_behind, num_returns=len(self._left_behind), timeout=10)[1]:
                raise RunError("some workers still wait for the one that failed")
            self._left_behind = []
            calls = [
                getattr(actor, method).remote(*([each[rank]] if each else []), *arguments)
                for rank, actor in enumerate(self.actors)
            ]
        return functools.partial(self._results, calls, method)

    def _stop_if_failed(self) -> None:
        if self._watch.failure:
            raise self._watch.failure

    def _results(self, calls: list[Any], method: str) -> list[Any]:
        # In the order that they finish: after one rank fails, the others may wait in a collective for ever.
        results, pending = {}, calls
        deadline = time.monotonic() + self._watch.deadline_seconds + START_UP_SECONDS * (method in _START_UP)
        with self.in_use:
            while pending:
                self._stop_if_failed()
                finished, pending = ray.wait(pending, timeout=0.5)
                if not finished and time.monotonic() > deadline:
                    raise self._watch.report_hang([self.names[calls.index(call)] for call in pending], method)
                for call in finished:
                    try:
                        results[call] = ray.get(call)
                    except RayError as error:
                        self._left_behind = pending
                        raise self._explain(error, self.names[calls.index(call)]) from None
        return [results[call] for call in calls]

    def _explain(self, error: RayError, name: str) -> ReportedError:
        if not isinstance(error, RayTaskError):
            return self._watch.report_death(name, error)
        if isinstance(error.cause, ReportedError):
            return error.cause
        if is_out_of_memory(error.cause):
            return RunError(f"{self._watch.describe(name)} failed: {summarize(error.cause)}. {OUT_OF_MEMORY}")
        # A rank that dies breaks its peers' connections, and their errors can arrive first.
        cut_off = _CUT_OFF.search(repr(error.cause))
        if failure := self._watch.await_failure(NODE_LOSS_SECONDS if cut_off else 1.5 * PING_SECONDS):
            return failure
        if cut_off:
            return self._watch.fail(WorkerLost(f"{self._watch.describe(name)} is cut off: {summarize(error.cause)}"))
        return RunError(f"{name} failed:\n{error}")
