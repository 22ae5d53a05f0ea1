"""Policy workers as Ray actors in a placement group. Import this only inside a `ray_session`."""

import os
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nemo_rl_lite.cluster.group import SINGLE_NODE_ENV
from nemo_rl_lite.config.schema import ClusterConfig
from nemo_rl_lite.errors import InputError, ReportedError, RunError, summarize
from nemo_rl_lite.policy.worker import PolicyWorker
from nemo_rl_lite.terminal import say

PLACEMENT_SECONDS = 60


@dataclass(frozen=True)
class Placement:
    nodes: int
    workers_per_node: int
    on_gpus: bool
    threads: int  # for each worker; more threads than cores slow everything sharply


def plan_placement(config: ClusterConfig, node_resources: list[dict[str, float]]) -> Placement:
    """Refuses what the cluster does not have, since Ray would wait for it for ever."""
    usable = [node for node in node_resources if node.get("CPU")]
    gpus = [int(node.get("GPU", 0)) for node in usable]
    if config.num_nodes > len(usable):
        raise InputError(
            f"cluster.num_nodes asks for {config.num_nodes} nodes, but Ray has {len(usable)} with CPUs; "
            "cluster.address names a cluster to join"
        )
    available = sorted(gpus, reverse=True)[config.num_nodes - 1]
    wanted = (available or max(gpus)) if config.gpus_per_node is None else config.gpus_per_node
    if wanted > available:
        raise InputError(
            f"cluster.gpus_per_node asks for {wanted} GPUs on each of {config.num_nodes} node(s), "
            f"but Ray's nodes have {', '.join(map(str, gpus))}"
        )
    workers = wanted or config.cpu_workers_per_node
    cores = min(node["CPU"] for node in usable if node.get("GPU", 0) >= wanted)
    return Placement(config.num_nodes, workers, on_gpus=wanted > 0, threads=max(1, int(cores // workers)))


class _Actor(PolicyWorker):
    def rendezvous(self, single_node: bool) -> str:
        if single_node:  # a file, which torch removes, needs no open port
            descriptor, path = tempfile.mkstemp(prefix="nemo-rl-lite-")
            os.close(descriptor)
            return f"file://{path}"
        with socket.socket() as listener:
            listener.bind((ray.util.get_node_ip_address(), 0))
            return "tcp://{}:{}".format(*listener.getsockname())


class RayGroup:
    def __init__(self, actors: list[Any]) -> None:
        self.actors, self.size = actors, len(actors)

    def call(self, method: str, *arguments: Any, each: Sequence[Any] | None = None) -> list[Any]:
        calls = [
            getattr(actor, method).remote(*([each[rank]] if each else []), *arguments)
            for rank, actor in enumerate(self.actors)
        ]
        # In the order that they finish: after one rank fails, the others may wait in a collective for ever.
        results, pending = {}, calls
        while pending:
            (done,), pending = ray.wait(pending)
            try:
                results[done] = ray.get(done)
            except RayError as error:
                raise self._explain(error, calls, done) from None
        return [results[call] for call in calls]

    @staticmethod
    def _explain(error: RayError, calls: list[Any], failed: Any) -> ReportedError:
        if isinstance(error, RayTaskError) and isinstance(error.cause, ReportedError):
            return error.cause
        # A rank that dies breaks its peers' connections, and their errors can arrive first.
        for call in ray.wait(calls, num_returns=len(calls), timeout=3)[0]:
            try:
                ray.get(call)
            except RayActorError as death:
                return RunError(f"policy worker {calls.index(call)} died: {str(death).strip().splitlines()[-1]}")
            except RayError:
                continue
        detail = error.traceback_str if isinstance(error, RayTaskError) else summarize(error)
        return RunError(f"policy worker {calls.index(failed)} failed:\n{detail}")


@contextmanager
def ray_workers(config: ClusterConfig, where: str) -> Iterator[RayGroup]:
    plan = plan_placement(config, [node["Resources"] for node in ray.nodes() if node["Alive"]])
    # One bundle a node. A worker reserves its GPU; the node's cores are shared out by thread count.
    bundle = {"CPU": 1.0, **({"GPU": float(plan.workers_per_node)} if plan.on_gpus else {})}
    reservation = placement_group([bundle] * plan.nodes, strategy="STRICT_SPREAD")
    actors: list[Any] = []
    try:
        if not reservation.wait(PLACEMENT_SECONDS):
            free = {name: ray.available_resources().get(name, 0.0) for name in bundle}
            raise InputError(f"Ray did not grant {plan.nodes} x {bundle} in {PLACEMENT_SECONDS} s; free now: {free}")
        size = plan.nodes * plan.workers_per_node
        say(f"Workers: {size} on {'GPUs' if plan.on_gpus else f'CPUs, {plan.threads} thread(s) each'}, in {where}")

        variables = {"OMP_NUM_THREADS": str(plan.threads), **(SINGLE_NODE_ENV if plan.nodes == 1 else {})}
        remote_class: Any = ray.remote(_Actor)
        for rank in range(size):
            options = remote_class.options(
                num_cpus=0,
                num_gpus=int(plan.on_gpus),
                scheduling_strategy=PlacementGroupSchedulingStrategy(reservation, rank // plan.workers_per_node),
                runtime_env={"env_vars": variables},
            )
            actors.append(options.remote())
        (rendezvous,) = RayGroup(actors[:1]).call("rendezvous", plan.nodes == 1)
        group = RayGroup(actors)
        group.call("connect", size, rendezvous, "cuda" if plan.on_gpus else "cpu", each=range(size))
        yield group
    finally:
        for actor in actors:
            ray.kill(actor)
        remove_placement_group(reservation)
