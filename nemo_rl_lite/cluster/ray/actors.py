"""Starts workers as Ray actors in a placement group. Import this only inside a `ray_session`."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nemo_rl_lite.algorithms.grpo.config import GRPOConfig
from nemo_rl_lite.cluster.group import LOG_LEVELS, SINGLE_NODE_ENV, Launch
from nemo_rl_lite.cluster.placement import Placement, split_placement
from nemo_rl_lite.cluster.ray import on_node
from nemo_rl_lite.cluster.ray.group import RayGroup
from nemo_rl_lite.cluster.ray.nodes import plan_nodes, reserve_nodes
from nemo_rl_lite.cluster.ray.watch import Watch
from nemo_rl_lite.config.schema import ClusterConfig
from nemo_rl_lite.generation.engine import Engine
from nemo_rl_lite.utils.terminal import say
from nemo_rl_lite.utils.user_code import USERS_MODULES
from nemo_rl_lite.workers.refit import SourceWorker

_HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}  # torch's large CPU tensors are otherwise faulted in 4 KiB at a time


class _PolicyActor(SourceWorker):
    def rendezvous(self, single_node: bool) -> str:
        """A new meeting point, which rank 0 will host."""
        if single_node:  # a file needs no open port
            return f"file://{on_node.new_file()}"
        with socket.socket() as listener:
            listener.bind((ray.util.get_node_ip_address(), 0))
            return "tcp://{}:{}".format(*listener.getsockname())

    def visible_gpu(self) -> str:
        return os.environ["CUDA_VISIBLE_DEVICES"]


class _Reservation:
    """An actor reserves its GPUs; a node's cores are shared out by thread count."""

    def __init__(self, whole: Placement, group: Any, bundles: list[int], watch: Watch) -> None:
        self.whole, self.group, self.bundles, self.watch = whole, group, bundles, watch
        self.groups: list[RayGroup] = []

    def start(self, actor_class: type, node: int, gpus: int, threads: int, variables: dict[str, str]) -> Any:
        variables = {**variables, **_HUGE_PAGES, "OMP_NUM_THREADS": str(threads)}
        variables |= {name: os.environ[name] for name in LOG_LEVELS if name in os.environ}
        variables |= SINGLE_NODE_ENV if self.whole.nodes == 1 else {}
        remote_class: Any = ray.remote(actor_class)
        options = remote_class.options(
            num_cpus=0,
            num_gpus=gpus,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self.group, self.bundles[node]),
            runtime_env={"env_vars": variables},
        )
        return options.remote()

    def gather(self, role: str, actors: list[Any], plan: Placement) -> RayGroup:
        group = RayGroup(role, actors, plan.workers_per_node, plan.on_gpus, self.watch)
        self.groups.append(group)
        self.watch.actors.update(zip(group.names, actors, strict=True))
        self.watch.processes.update(zip(group.names, group.call("__ray_call__", on_node.enroll), strict=True))
        return group


@contextmanager
def _reserve(whole: Placement, config: ClusterConfig, launch: Launch) -> Iterator[_Reservation]:
    with reserve_nodes(whole, config, launch) as (group, bundles):
        reservation = _Reservation(whole, group, bundles, Watch(config.worker_timeout_seconds))
        try:
            yield reservation
        finally:
            reservation.watch.close()
            for workers in reservation.groups:
                with workers.in_use:
                    for actor in workers.actors:
                        ray.kill(actor)


def _start_policy(reservation: _Reservation, plan: Placement, where: str) -> RayGroup:
    say(f"Workers: {plan}, in {where}")
    for module in USERS_MODULES:  # a loss travels as code, since the workers may not see its file
        ray.cloudpickle.register_pickle_by_value(module)
    nodes = [rank // plan.workers_per_node for rank in range(plan.size)]
    actors = [reservation.start(_PolicyActor, node, int(plan.on_gpus), plan.threads, {}) for node in nodes]
    group = reservation.gather("policy", actors, plan)
    rendezvous = group.call("rendezvous", plan.nodes == 1)[0]
    group.call("connect", plan.size, rendezvous, "cuda" if plan.on_gpus else "cpu", each=range(plan.size))
    return group


@contextmanager
def ray_workers(config: ClusterConfig, where: str, launch: Launch) -> Iterator[RayGroup]:
    whole = plan_nodes(config, launch)
    with _reserve(whole, config, launch) as reservation:
        yield _start_policy(reservation, whole, where)


@contextmanager
def ray_workers_and_engines(
    config: GRPOConfig, engine: type[Engine], where: str, launch: Launch
) -> Iterator[tuple[RayGroup, RayGroup]]:
    whole, generation = plan_nodes(config.cluster, launch), config.policy.generation
    policy_plan, plan = split_placement(whole, generation, config.grpo.async_grpo.enabled)
    width = generation.vllm_cfg.tensor_parallel_size
    with _reserve(whole, config.cluster, launch) as reservation:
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
        yield workers, reservation.gather("generation", actors, plan)
