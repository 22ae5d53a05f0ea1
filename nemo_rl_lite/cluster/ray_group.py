"""Calls a group of Ray actors, and says which of them failed. Import this only inside a `ray_session`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from nemo_rl_lite.cluster.group import WorkerGroup
from nemo_rl_lite.errors import ReportedError, RunError, summarize


class RayGroup(WorkerGroup):
    def __init__(self, role: str, actors: list[Any], per_node: int, on_gpus: bool) -> None:
        self.role, self.actors, self.size, self.on_gpus = role, actors, len(actors), on_gpus
        self.per_node = per_node

    def submit(self, method: str, *arguments: Any, each: Sequence[Any] | None = None) -> Callable[[], list[Any]]:
        calls = [
            getattr(actor, method).remote(*([each[rank]] if each else []), *arguments)
            for rank, actor in enumerate(self.actors)
        ]
        return functools.partial(self._results, calls)

    def _results(self, calls: list[Any]) -> list[Any]:
        # In the order that they finish: after one rank fails, the others may wait in a collective for ever.
        results, pending = {}, calls
        while pending:
            (done,), pending = ray.wait(pending)
            try:
                results[done] = ray.get(done)
            except RayError as error:
                raise self._explain(error, calls, done) from None
        return [results[call] for call in calls]

    def _explain(self, error: RayError, calls: list[Any], failed: Any) -> ReportedError:
        if isinstance(error, RayTaskError) and isinstance(error.cause, ReportedError):
            return error.cause
        # A rank that dies breaks its peers' connections, and their errors can arrive first.
        for call in ray.wait(calls, num_returns=len(calls), timeout=3)[0]:
            try:
                ray.get(call)
            except RayActorError as death:
                return RunError(f"{self.role} worker {calls.index(call)} died: {str(death).strip().splitlines()[-1]}")
            except RayError:
                continue
        detail = str(error) if isinstance(error, RayTaskError) else summarize(error)
        return RunError(f"{self.role} worker {calls.index(failed)} failed:\n{detail}")
