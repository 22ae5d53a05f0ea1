"""Watches all of a run's workers, busy or idle, and names the one that died or hangs. Needs a `ray_session`."""

import threading
from collections import Counter, defaultdict
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, OutOfMemoryError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nemo_rl_lite.cluster.ray import on_node
from nemo_rl_lite.utils.errors import OUT_OF_MEMORY, RunError, WorkerLost, summarize
from nemo_rl_lite.utils.terminal import say

PING_SECONDS = 2
STACK_SECONDS = 20
_WAITING = ("/torch/distributed/", "/generation/transport.py")  # for a peer


def task_on(node_id: str, function: Any) -> Any:
    return ray.remote(function).options(
        num_cpus=0, max_retries=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False)
    )


class Watch:
    def __init__(self, deadline_seconds: float) -> None:
        self.deadline_seconds = deadline_seconds
        self.actors: dict[str, Any] = {}  # by name, such as "policy worker 1"
        self.processes: dict[str, on_node.Process] = {}
        self.failure: RunError | None = None
        self._failed = threading.Event()
        self._pinging = threading.Thread(target=self._ping, daemon=True)
        self._pinging.start()

    def _ping(self) -> None:
        """A ping waits behind a busy actor's call, but fails as soon as Ray knows of a death."""
        pings: dict[Any, str] = {}
        while not self._failed.wait(PING_SECONDS):
            waiting = set(pings.values())
            pings |= {a.__ray_ready__.remote(): name for name, a in self.actors.copy().items() if name not in waiting}
            for answered in ray.wait(list(pings), num_returns=len(pings), timeout=0.1)[0] if pings else ():
                name = pings.pop(answered)
                try:
                    ray.get(answered)
                except RayError as error:
                    self.report_death(name, error)

    def fail(self, failure: RunError) -> RunError:
        """The first failure is the cause, and every call after it ends with that."""
        if not self.failure and isinstance(failure, WorkerLost):  # at once, as the driver may be busy with rewards
            say(f"Warning: {failure}")
        self.failure = self.failure or failure
        self._failed.set()
        return self.failure

    def await_failure(self, seconds: float) -> RunError | None:
        self._failed.wait(seconds)
        return self.failure

    def close(self) -> None:
        self.fail(RunError("the workers have been stopped"))
        self._pinging.join()

    def describe(self, name: str) -> str:
        process = self.processes.get(name)
        return f"{name} (pid {process.pid} on {process.address})" if process else name

    def report_death(self, name: str, error: RayError) -> RunError:
        if isinstance(error, OutOfMemoryError):  # new workers would need as much
            return self.fail(RunError(f"{self.describe(name)} was killed by Ray: {summarize(error)}. {OUT_OF_MEMORY}"))
        cause = " ".join(line.strip() for line in str(error).splitlines()[1:] if not line.startswith("\t"))
        if isinstance(error, ActorUnavailableError):
            cause = "its process or its node no longer answers"
        elif "Worker unexpectedly exits" in cause:  # Ray goes on with a paragraph of guesses
            cause = "its process ended without notice, as after SIGKILL, a crash or the kernel's out-of-memory killer"
        return self.fail(WorkerLost(f"{self.describe(name)} died: {cause or summarize(error)}"))

    def _stacks(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name, process in self.processes.items():
            names[process.node_id].append(name)
        asked = {
            task_on(node, on_node.read_stacks).remote([self.processes[name] for name in there]): there
            for node, there in names.items()
        }
        stacks: dict[str, list[str]] = {name: [] for name in self.processes}
        for answered in ray.wait(list(asked), num_returns=len(asked), timeout=STACK_SECONDS)[0] if asked else ():
            try:
                stacks.update(zip(asked[answered], ray.get(answered), strict=True))
            except RayError:  # its node is gone, so those workers count as frozen
                continue
        return stacks

    def report_hang(self, late: list[str], method: str) -> RunError:
        """The others wait for the one at fault, so it is one that is frozen, or else one that waits for no peer."""
        stacks = self._stacks()
        frozen = {name: "its process or node is frozen" for name, stack in stacks.items() if not stack}
        places = {name: "it is in " + ", from ".join(stacks.get(name, ["its start-up"])[:3]) for name in late}
        busy = {name: place for name, place in places.items() if not any(part in place for part in _WAITING)}
        # On GPUs the others wait in ordinary code, but all in the same place.
        crowds = Counter(busy.values())
        odd = {name: place for name, place in busy.items() if crowds[place] == min(crowds.values())}
        lines = [f"{self.describe(name)} hangs: {why}" for name, why in (frozen or odd or places).items()]
        deadline = f"`{method}` passed cluster.worker_timeout_seconds={self.deadline_seconds:g}"
        return self.fail(WorkerLost("\n".join([*lines[:8], deadline])))
