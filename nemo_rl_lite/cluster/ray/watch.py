"""Watches all of a run's workers, busy or idle, and names the one that died or hangs. Needs a `ray_session`."""

import threading
from collections import Counter, defaultdict
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, OutOfMemoryError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nemo_rl_lite.cluster.ray import on_node
from nemo_rl_lite.utils.compat import ray as ray_compat
from nemo_rl_lite.utils.errors import OUT_OF_MEMORY, RunError, WorkerLost, summarize
from nemo_rl_lite.utils.terminal import warn

PING_SECONDS = 2
STACK_SECONDS = 20  # for a node to send its workers' stacks
_FRAMES_SHOWN = 3
_WORKERS_SHOWN = 8
_COLLECTIVE_FILES = ("/torch/distributed/", "/generation/transport.py")  # a worker in these waits for a peer


def task_on(node_id: str, function: Any) -> Any:
    """Wraps a function as a Ray task that runs on one node, reserves nothing and is not retried."""
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return ray.remote(function).options(num_cpus=0, max_retries=0, scheduling_strategy=strategy)


def _finished_within(seconds: float, calls: list[Any]) -> list[Any]:
    if not calls:
        return []
    finished, _ = ray.wait(calls, num_returns=len(calls), timeout=seconds)
    return finished


def _suspects(late: list[str], stacks: dict[str, list[str]]) -> dict[str, str]:
    """Picks the workers that the others are waiting for, and says what each is doing.

    Those are the frozen ones, or else the late ones that wait for no peer, or else all the late ones.
    """
    frozen = {name: "its process or node is frozen" for name, stack in stacks.items() if not stack}
    if frozen:
        return frozen

    places = {}
    for name in late:
        frames = stacks.get(name, ["its start-up"])
        places[name] = "it is in " + ", from ".join(frames[:_FRAMES_SHOWN])
    busy = {name: place for name, place in places.items() if not any(file in place for file in _COLLECTIVE_FILES)}
    if not busy:
        return places

    # On GPUs the peers wait in ordinary code, but all in the same place. So the rarest place is the suspect.
    counts = Counter(busy.values())
    rarest = min(counts.values())
    return {name: place for name, place in busy.items() if counts[place] == rarest}


class Watch:
    """Pings the workers from a background thread, and records the run's first failure."""

    def __init__(self, deadline_seconds: float) -> None:
        self.deadline_seconds = deadline_seconds
        self.actors: dict[str, Any] = {}  # by name, such as "policy worker 1"
        self.processes: dict[str, on_node.Process] = {}
        self.failure: RunError | None = None
        self._failed = threading.Event()
        self._pinging = threading.Thread(target=self._ping, daemon=True)
        self._pinging.start()

    def _ping(self) -> None:
        """Keeps one ping pending on each actor. It queues behind a busy actor's call, but fails at once on a death."""
        pending: dict[Any, str] = {}  # the worker's name, by ping
        while not self._failed.wait(PING_SECONDS):
            pinged = set(pending.values())
            for name, actor in self.actors.copy().items():  # another thread adds to them
                if name not in pinged:
                    pending[ray_compat.ping(actor)] = name
            for ping in _finished_within(0.1, list(pending)):
                name = pending.pop(ping)
                try:
                    ray.get(ping)
                except RayError as error:
                    self.report_death(name, error)

    def fail(self, failure: RunError) -> RunError:
        """Records a failure and returns the run's first. That one is the cause, so every later call ends with it."""
        if self.failure is None and isinstance(failure, WorkerLost):
            warn(str(failure))  # at once, since the driver may be busy with rewards
        if self.failure is None:  # checked again, since another thread may have failed during the warning
            self.failure = failure
        self._failed.set()
        return self.failure

    def await_failure(self, seconds: float) -> RunError | None:
        """Waits up to `seconds` for a failure, and returns it if there is one."""
        self._failed.wait(seconds)
        return self.failure

    def close(self) -> None:
        """Stops the pings, and makes any later call to the workers fail."""
        self.fail(RunError("the workers have been stopped"))
        self._pinging.join()

    def describe(self, name: str) -> str:
        """Returns a worker's name with its pid and address, once those are known."""
        process = self.processes.get(name)
        if process is None:
            return name
        return f"{name} (pid {process.pid} on {process.address})"

    def report_death(self, name: str, error: RayError) -> RunError:
        """Records that a worker died, and returns the run's first failure."""
        worker = self.describe(name)
        if isinstance(error, OutOfMemoryError):  # no restart, since new workers would need as much memory
            return self.fail(RunError(f"{worker} was killed by Ray: {summarize(error)}. {OUT_OF_MEMORY}"))
        if isinstance(error, ActorUnavailableError):
            cause = "its process or its node no longer answers"
        elif ray_compat.exited_without_notice(error):  # Ray's own text is a paragraph of guesses
            cause = "its process ended without notice, as after SIGKILL, a crash or the kernel's out-of-memory killer"
        else:
            cause = ray_compat.cause_of_death(error) or summarize(error)
        return self.fail(WorkerLost(f"{worker} died: {cause}"))

    def report_hang(self, late: list[str], method: str) -> RunError:
        """Records that the `late` workers missed the deadline in `method`, and returns the run's first failure."""
        suspects = _suspects(late, self._read_stacks())
        lines = [f"{self.describe(name)} hangs: {doing}" for name, doing in suspects.items()]
        deadline = f"`{method}` passed cluster.worker_timeout_seconds={self.deadline_seconds:g}"
        return self.fail(WorkerLost("\n".join([*lines[:_WORKERS_SHOWN], deadline])))

    def _read_stacks(self) -> dict[str, list[str]]:
        """Returns each worker's stack by its name. It is empty if the worker or its node does not answer."""
        names_by_node = defaultdict(list)
        for name, process in self.processes.items():
            names_by_node[process.node_id].append(name)

        names_by_call = {}
        for node_id, names in names_by_node.items():
            processes = [self.processes[name] for name in names]
            call = task_on(node_id, on_node.read_stacks).remote(processes)
            names_by_call[call] = names

        stacks: dict[str, list[str]] = {name: [] for name in self.processes}
        for call in _finished_within(STACK_SECONDS, list(names_by_call)):
            try:
                stacks.update(zip(names_by_call[call], ray.get(call), strict=True))
            except RayError:  # the node is gone, so its workers count as frozen
                continue
        return stacks
