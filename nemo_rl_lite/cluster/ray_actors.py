"""Starts workers as Ray actors in a placement group. Import this only inside a `ray_session`."""

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nemo_rl_lite.cluster.group import SINGLE_NODE_ENV, Launch
from nemo_rl_lite.cluster.placement import Placement, plan_placement, split_placement
from nemo_rl_lite.cluster.ray_group import RayGroup
from nemo_rl_lite.config.grpo import GRPOConfig
from nemo_rl_lite.config.schema import ClusterConfig
from nemo_rl_lite.errors import InputError
from nemo_rl_lite.generation.engine import Engine
from nemo_rl_lite.generation.source import SourceWorker
from nemo_rl_lite.terminal import say

PLACEMENT_SECONDS = 60
_HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}  # torch's large CPU tensors are otherwise faulted in 4 KiB at a time


class _PolicyActor(SourceWorker):
    def rendezvous(self, single_node: bool) -> str:
        """A new meeting point, which rank 0 will host."""
        if single_node:  # a file needs no open port. It lies with Ray's own, since an actor is killed without notice
            logs = ray.get_runtime_context().worker.node.get_logs_dir_path()
            descriptor, path = tempfile.mkstemp(dir=os.path.dirname(logs))
            os.close(descriptor)
            return f"file://{path}"
        with socket.socket() as listener:
            listener.bind((ray.util.get_node_ip_address(), 0))
            return "tcp://{}:{}".format(*listener.getsockname())

    def visible_gpu(self) -> str:
        return os.environ["CUDA_VISIBLE_DEVICES"]


class _Reservation:
    """One bundle a node. An actor reserves its GPUs; the node's cores are shared out by thread count."""

    def __init__(self, whole: Placement) -> None:
        self.whole = whole
        self.bundle = {"CPU": 1.0, **({"GPU": float(whole.workers_per_node)} if whole.on_gpus else {})}
        self.group = placement_group([self.bundle] * whole.nodes, strategy="STRICT_SPREAD")
        self.actors: list[Any] = []

    def start(self, actor_class: type, node: int, gpus: int, threads: int, variables: dict[str, str]) -> Any:
        variables = {**variables, **_HUGE_PAGES, "OMP_NUM_THREADS": str(threads)}
        variables |= SINGLE_NODE_ENV if self.whole.nodes == 1 else {}
        remote_class: Any = ray.remote(actor_class)
        options = remote_class.options(
            num_cpus=0,
            num_gpus=gpus,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self.group, node),
            runtime_env={"env_vars": variables},
        )
        self.actors.append(options.remote())
        return self.actors[-1]


@contextmanager
def _reserve(whole: Placement) -> Iterator[_Reservation]:
    reservation = _Reservation(whole)
    try:
        if not reservation.group.wait(PLACEMENT_SECONDS):
            free = {name: ray.available_resources().get(name, 0.0) for name in reservation.bundle}
            raise InputError(
                f"Ray did not grant {whole.nodes} x {reservation.bundle} in {PLACEMENT_SECONDS} s; free now: {free}"
            )
        yield reservation
    finally:
        for actor in reservation.actors:
            ray.kill(actor)
        remove_placement_group(reservation.group)


def _plan(config: ClusterConfig) -> Placement:
    return plan_placement(config, [node["Resources"] for node in ray.nodes() if node["Alive"]])


def _start_policy(reservation: _Reservation, plan: Placement, where: str) -> RayGroup:
    say(f"Workers: {plan}, in {where}")
    nodes = [rank // plan.workers_per_node for rank in range(plan.size)]
    actors = [reservation.start(_PolicyActor, node, int(plan.on_gpus), plan.threads, {}) for node in nodes]
    (rendezvous,) = RayGroup("policy", actors[:1], 1, plan.on_gpus).call("rendezvous", plan.nodes == 1)
    group = RayGroup("policy", actors, plan.workers_per_node, plan.on_gpus)
    group.call("connect", plan.size, rendezvous, "cuda" if plan.on_gpus else "cpu", each=range(plan.size))
    return group


@contextmanager
def ray_workers(config: ClusterConfig, where: str, launch: Launch) -> Iterator[RayGroup]:
    whole = _plan(config)
    with _reserve(whole) as reservation:
        yield _start_policy(reservation, whole, where)


@contextmanager
def ray_workers_and_engines(
    config: GRPOConfig, engine: type[Engine], where: str, launch: Launch
) -> Iterator[tuple[RayGroup, RayGroup]]:
    whole, generation = _plan(config.cluster), config.policy.generation
    policy_plan, plan = split_placement(whole, generation, config.grpo.async_grpo.enabled)
    width = generation.vllm_cfg.tensor_parallel_size
    with _reserve(whole) as reservation:
        workers = _start_policy(reservation, policy_plan, where)
        say(f"Generation workers: {plan}" + (f", {width}-way tensor parallel" if width > 1 else ""))
        # A colocated engine reserves nothing, and is shown the GPUs of `width` policy workers.
        borrowed = workers.call("visible_gpu") if plan.on_gpus and generation.colocated.enabled else []
        actors = []
        for replica in range(plan.size):
            node = whole.nodes - plan.nodes + replica // plan.workers_per_node
            shown = ",".join(borrowed[replica * width : (replica + 1) * width])
            variables = {"CUDA_VISIBLE_DEVICES": shown, "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
            gpus = width if plan.on_gpus and not borrowed else 0
            actors.append(reservation.start(engine, node, gpus, plan.threads, variables if borrowed else {}))
        yield workers, RayGroup("generation", actors, plan.workers_per_node, plan.on_gpus)
