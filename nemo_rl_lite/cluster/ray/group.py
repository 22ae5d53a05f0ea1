"""Calls a group of Ray actors, and says which of them failed. Import this only inside a `ray_session`."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from nemo_rl_lite.cluster.group import Call, Worker, WorkerGroup
from nemo_rl_lite.cluster.ray import on_node
from nemo_rl_lite.cluster.ray.watch import PING_SECONDS, Watch
from nemo_rl_lite.generation.engine import Engine
from nemo_rl_lite.utils.compat.ray import apply_on
from nemo_rl_lite.utils.compat.torch import is_communication_error, is_out_of_memory
from nemo_rl_lite.utils.compat.vllm import is_engine_death
from nemo_rl_lite.utils.environment import shows_vllm_logs
from nemo_rl_lite.utils.errors import OUT_OF_MEMORY, ReportedError, RunError, WorkerLost, root_cause, summarize
from nemo_rl_lite.workers.refit import RefitWorker

START_UP_SECONDS = 1800  # on top of the deadline, for imports, downloads and compiling
NODE_LOSS_SECONDS = 20  # within which Ray notices that a node is gone
_STRAGGLER_SECONDS = 10  # for the other ranks to finish a call that has failed on one
_START_UP = (
    on_node.enroll,
    RefitWorker.connect,
    RefitWorker.load,
    RefitWorker.load_reward_model,
    RefitWorker.calibrate_fp8,
    RefitWorker.open_link,
    RefitWorker.checksums,
    RefitWorker.restore,
    Engine.load,
    Engine.open_link,
)


def _remote(actor: Any, call: Call, args: tuple[Any, ...]) -> Any:
    if call.is_method:
        return getattr(actor, call.function.__name__).remote(*args, **call.kwargs)
    return apply_on(actor, functools.partial(call.function, **call.kwargs), *args)


class RayGroup(WorkerGroup[Worker]):
    def __init__(self, role: str, actors: list[Any], per_node: int, on_gpus: bool, watch: Watch) -> None:
        self._role = role
        self.actors = actors
        self.size = len(actors)
        self.per_node = per_node
        self.on_gpus = on_gpus
        self.names = [f"{role} worker {rank}" for rank in range(self.size)]
        self.in_use = threading.Lock()  # Ray must not be shut down under a thread that still calls it
        self._watch = watch
        self._stragglers: list[Any] = []
        self._members: list[RayGroup[Worker]] = []

    def member(self, rank: int) -> "RayGroup[Worker]":
        member: RayGroup[Worker] = RayGroup(self._role, [self.actors[rank]], 1, self.on_gpus, self._watch)
        member.names = [self.names[rank]]
        self._members.append(member)
        return member

    def kill(self) -> None:
        """Kills the actors, once no thread calls them any more."""
        for member in self._members:
            member.kill()
        with self.in_use:
            for actor in self.actors:
                ray.kill(actor)

    def start(self, call: Call) -> Callable[[], list[Any]]:
        with self.in_use:
            self._stop_if_failed()
            self._await_stragglers()
            futures = [_remote(actor, call, args) for actor, args in zip(self.actors, call.args, strict=True)]
        return functools.partial(self._results, futures, call.function)

    def _stop_if_failed(self) -> None:
        if self._watch.failure:
            raise self._watch.failure

    def _await_stragglers(self) -> None:
        if not self._stragglers:
            return
        _, pending = ray.wait(self._stragglers, num_returns=len(self._stragglers), timeout=_STRAGGLER_SECONDS)
        if pending:
            raise RunError("some workers still wait for the one that failed")
        self._stragglers = []

    def _results(self, futures: list[Any], function: Callable[..., Any]) -> list[Any]:
        """Collects results as they finish: after one rank fails, the others may wait in a collective for ever."""
        names = dict(zip(futures, self.names, strict=True))
        deadline = time.monotonic() + self._watch.deadline_seconds
        if function in _START_UP:
            deadline += START_UP_SECONDS
        results = {}
        pending = futures
        with self.in_use:
            while pending:
                self._stop_if_failed()
                finished, pending = ray.wait(pending, timeout=0.5)
                if not finished and time.monotonic() > deadline:
                    raise self._watch.report_hang([names[future] for future in pending], function.__name__)
                for future in finished:
                    try:
                        results[future] = ray.get(future)
                    except RayError as error:
                        self._stragglers = pending
                        raise self._explain(error, names[future]) from None
        return [results[future] for future in futures]

    def _explain(self, error: RayError, name: str) -> ReportedError:
        if not isinstance(error, RayTaskError):
            return self._watch.report_death(name, error)
        cause = error.cause
        if isinstance(cause, ReportedError):
            return cause
        if is_out_of_memory(cause):
            return RunError(f"{self._watch.describe(name)} failed: {summarize(cause)}. {OUT_OF_MEMORY}")
        # A rank that dies breaks its peers' connections, and their errors can arrive first.
        is_cut_off = is_communication_error(cause) or is_engine_death(cause)
        failure = self._watch.await_failure(NODE_LOSS_SECONDS if is_cut_off else 1.5 * PING_SECONDS)
        if failure:
            return failure
        if is_cut_off:
            return self._watch.fail(WorkerLost(f"{self._watch.describe(name)} is cut off: {summarize(cause)}"))
        if self._role == "generation" and not shows_vllm_logs():  # its traceback is mostly vLLM's
            reason = root_cause(str(error)) or summarize(cause)
            return RunError(f"{name} failed: {reason}. logger.verbose=true shows more")
        return RunError(f"{name} failed:\n{error}")
