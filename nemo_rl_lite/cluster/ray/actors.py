"""Starts workers as Ray actors in a placement group. Import this only inside a `ray_session`."""

import functools
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nemo_rl_lite.cluster.engines import ENGINES, Engines, EngineSpec
from nemo_rl_lite.cluster.group import Launch, StartPool
from nemo_rl_lite.cluster.placement import Placement, split_placement
from nemo_rl_lite.cluster.ray import on_node
from nemo_rl_lite.cluster.ray.function_pool import RayFunctionPool
from nemo_rl_lite.cluster.ray.group import RayGroup
from nemo_rl_lite.cluster.ray.nodes import plan_nodes, reserve_nodes
from nemo_rl_lite.cluster.ray.watch import Watch
from nemo_rl_lite.config.schema import ClusterConfig
from nemo_rl_lite.generation.transport import Link
from nemo_rl_lite.utils.compat import ray as ray_compat
from nemo_rl_lite.utils.environment import SINGLE_NODE_ENV, workers_variables
from nemo_rl_lite.utils.redaction import may_be_secret
from nemo_rl_lite.utils.terminal import say
from nemo_rl_lite.utils.user_code import USERS_MODULES
from nemo_rl_lite.workers.functions import Functions, FunctionWorker
from nemo_rl_lite.workers.refit import RefitWorker

_HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}  # torch's large CPU tensors are otherwise faulted in 4 KiB at a time


class _Reservation:
    """Starts actors on reserved nodes. An actor reserves its GPUs; a node's cores are divided by thread count."""

    def __init__(self, whole: Placement, placement_group: Any, bundles: list[int], watch: Watch) -> None:
        self.whole = whole
        self._placement_group = placement_group
        self._bundles = bundles
        self._watch = watch
        self._groups: list[RayGroup[Any]] = []

    def start(self, actor_class: type, node: int, gpus: int, threads: int, variables: dict[str, str]) -> Any:
        passed = workers_variables()
        # Ray logs a runtime environment, and shows it in its dashboard. It does neither with a call's arguments.
        secrets = {name: passed.pop(name) for name in list(passed) if may_be_secret(name, passed[name])}
        variables = {**passed, **variables, **_HUGE_PAGES, "OMP_NUM_THREADS": str(threads)}
        if self.whole.nodes == 1:
            variables |= SINGLE_NODE_ENV
        remote_class: Any = ray.remote(actor_class)
        options = remote_class.options(
            num_cpus=0,
            num_gpus=gpus,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement_group, self._bundles[node]),
            runtime_env={"env_vars": variables},
        )
        actor = options.remote()
        if secrets:
            ray_compat.apply_on(actor, on_node.set_variables, secrets)  # an actor runs its calls in order
        return actor

    def gather(self, role: str, actors: list[Any], plan: Placement) -> RayGroup[Any]:
        group: RayGroup[Any] = RayGroup(role, actors, plan.workers_per_node, plan.on_gpus, self._watch)
        self._groups.append(group)
        self._watch.actors.update(zip(group.names, actors, strict=True))
        self._watch.processes.update(zip(group.names, group.apply(on_node.enroll), strict=True))
        return group

    def close(self) -> None:
        self._watch.close()
        for group in self._groups:
            group.kill()


def _start_trainers(reservation: _Reservation, plan: Placement, where: str) -> RayGroup[RefitWorker]:
    say(f"Workers: {plan}, in {where}")
    for module in USERS_MODULES:  # a loss travels as code, since the workers may not see its file
        ray.cloudpickle.register_pickle_by_value(module)
    nodes = [rank // plan.workers_per_node for rank in range(plan.size)]
    actors = [reservation.start(RefitWorker, node, int(plan.on_gpus), plan.threads, {}) for node in nodes]
    group: RayGroup[RefitWorker] = reservation.gather("policy", actors, plan)
    rendezvous = group.apply(on_node.new_rendezvous, plan.nodes == 1)[0]
    group.scatter(RefitWorker.connect, range(plan.size), plan.size, rendezvous, "cuda" if plan.on_gpus else "cpu")
    return group


def _new_link(workers: RayGroup[RefitWorker], spec: EngineSpec, plan: Placement, single_node: bool) -> Link:
    if plan.on_gpus and spec.generation.colocated.enabled:
        return Link("CUDA IPC")
    rendezvous = workers.apply(on_node.new_rendezvous, single_node)[0]
    world_size = 1 + plan.size * spec.generation.vllm_cfg.tensor_parallel_size
    return Link("nccl" if plan.on_gpus else "gloo", rendezvous, 0, world_size)


def _start_engines(
    reservation: _Reservation, workers: RayGroup[RefitWorker], spec: EngineSpec, plan: Placement
) -> Engines:
    width = spec.generation.vllm_cfg.tensor_parallel_size
    say(f"Generation workers: {plan}" + (f", {width}-way tensor parallel" if width > 1 else ""))
    # A colocated engine reserves nothing, and is shown the GPUs of `width` policy workers.
    is_colocated = plan.on_gpus and spec.generation.colocated.enabled
    borrowed = workers.apply(on_node.visible_gpus) if is_colocated else []
    gpus = width if plan.on_gpus and not is_colocated else 0
    first_node = reservation.whole.nodes - plan.nodes
    actors = []
    for replica in range(plan.size):
        variables = {}
        if is_colocated:
            shown = ",".join(borrowed[replica * width : (replica + 1) * width])
            variables = {"CUDA_VISIBLE_DEVICES": shown, "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
        node = first_node + replica // plan.workers_per_node
        actors.append(reservation.start(ENGINES[spec.backend], node, gpus, plan.threads, variables))
    group = reservation.gather("generation", actors, plan)
    return Engines(spec, group, functools.partial(_new_link, workers, spec, plan, reservation.whole.nodes == 1))


def _start_pool(reservation: _Reservation, functions: Functions, size: int) -> RayFunctionPool:
    """Spreads reward workers over the nodes. They are not watched, since losing one must not restart the run."""
    return RayFunctionPool(
        lambda index: reservation.start(FunctionWorker, index % reservation.whole.nodes, 0, 1, {}), functions, size
    )


@contextmanager
def ray_actors(
    config: ClusterConfig, spec: EngineSpec | None, where: str, launch: Launch
) -> Iterator[tuple[RayGroup[RefitWorker], Engines | None, StartPool]]:
    whole = plan_nodes(config, launch)
    trainer_plan, engine_plan = split_placement(whole, spec.generation, spec.overlapped) if spec else (whole, whole)
    with reserve_nodes(whole, config, launch) as (placement_group, bundles):
        watch = Watch(config.worker_timeout_seconds)
        with closing(_Reservation(whole, placement_group, bundles, watch)) as reservation:
            workers = _start_trainers(reservation, trainer_plan, where)
            engines = _start_engines(reservation, workers, spec, engine_plan) if spec else None
            yield workers, engines, functools.partial(_start_pool, reservation)
