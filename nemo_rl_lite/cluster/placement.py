"""Decides which workers go where. It refuses resources that the cluster lacks, since Ray would wait for ever."""

from dataclasses import dataclass, replace

from nemo_rl_lite.config.generation import GenerationConfig
from nemo_rl_lite.config.schema import ClusterConfig
from nemo_rl_lite.utils.errors import InputError

_COLOCATED = "policy.generation.colocated"


@dataclass(frozen=True)
class Placement:
    """The number and kind of a group's workers."""

    nodes: int
    workers_per_node: int
    on_gpus: bool
    threads: int  # for each process; more threads than cores slow everything sharply

    @property
    def size(self) -> int:
        return self.nodes * self.workers_per_node

    def __str__(self) -> str:
        if self.on_gpus:
            return f"{self.size} on GPUs"
        return f"{self.size} on CPUs, {self.threads} thread(s) each"


def plan_placement(config: ClusterConfig, node_resources: list[dict[str, float]]) -> Placement:
    """Places a run's workers on the cluster's nodes: one on each GPU, or `cpu_workers_per_node` with no GPUs."""
    usable = [node for node in node_resources if node.get("CPU")]
    if config.num_nodes > len(usable):
        raise InputError(
            f"cluster.num_nodes asks for {config.num_nodes} nodes, but Ray has {len(usable)} with CPUs; "
            "cluster.address names a cluster to join"
        )
    gpus = [int(node.get("GPU", 0)) for node in usable]
    available = sorted(gpus, reverse=True)[config.num_nodes - 1]  # on each of the best nodes
    wanted = config.gpus_per_node
    if wanted is None:
        wanted = available or max(gpus)  # if too few nodes have GPUs, refuse rather than fall back to CPUs
    if wanted > available:
        raise InputError(
            f"cluster.gpus_per_node asks for {wanted} GPUs on each of {config.num_nodes} node(s), "
            f"but Ray's nodes have {', '.join(map(str, gpus))}"
        )
    workers = wanted or config.cpu_workers_per_node
    cores = min(node["CPU"] for node in usable if node.get("GPU", 0) >= wanted)
    return Placement(config.num_nodes, workers, on_gpus=wanted > 0, threads=max(1, int(cores // workers)))


def split_placement(whole: Placement, config: GenerationConfig, overlapped: bool) -> tuple[Placement, Placement]:
    """Splits a run's placement into the policy's and the engines'. `overlapped` means that both work at once.

    The policy gets the first nodes, and the engines the last.
    """
    engine_nodes = config.colocated.resources.num_nodes or whole.nodes
    if engine_nodes > whole.nodes:
        raise InputError(
            f"{_COLOCATED}.resources.num_nodes asks for {engine_nodes} of cluster.num_nodes, which is {whole.nodes}"
        )
    if whole.on_gpus:
        return _split_gpus(whole, config, engine_nodes, overlapped)
    return _split_cores(whole, config, engine_nodes, overlapped)


def _split_cores(
    whole: Placement, config: GenerationConfig, engine_nodes: int, overlapped: bool
) -> tuple[Placement, Placement]:
    gpus = config.colocated.resources.gpus_per_node
    if gpus:
        raise InputError(f"{_COLOCATED}.resources.gpus_per_node asks for {gpus} GPUs, but the run has 0")

    if engine_nodes < whole.nodes:
        policy = replace(whole, nodes=whole.nodes - engine_nodes)
        shares = 1
    else:
        policy = whole
        alternate = config.colocated.enabled and not overlapped
        shares = 1 if alternate else 2  # when only one works at a time, each can use every core
    policy = replace(policy, threads=max(1, whole.threads // shares))

    cores = whole.threads * whole.workers_per_node
    engine_processes = config.cpu_replicas * config.vllm_cfg.tensor_parallel_size
    engine_threads = max(1, cores // (shares * engine_processes))
    return policy, Placement(engine_nodes, config.cpu_replicas, on_gpus=False, threads=engine_threads)


def _split_gpus(
    whole: Placement, config: GenerationConfig, engine_nodes: int, overlapped: bool
) -> tuple[Placement, Placement]:
    colocated = config.colocated.enabled
    if colocated and overlapped:
        raise InputError(f"async_grpo samples during training, so on GPUs it needs {_COLOCATED}.enabled=false")

    asked = config.colocated.resources.gpus_per_node
    splits_nodes = not colocated and engine_nodes == whole.nodes
    if splits_nodes:
        engine_gpus = asked or 0
        most_gpus = whole.workers_per_node - 1  # the policy needs one
    else:
        engine_gpus = asked or whole.workers_per_node
        most_gpus = whole.workers_per_node
    if not 0 < engine_gpus <= most_gpus:
        raise InputError(
            f"{_COLOCATED}.resources.gpus_per_node is {asked or 'not set'}, of {whole.workers_per_node} GPUs a node; "
            "generation and training each need some, unless resources.num_nodes gives generation whole nodes"
        )
    tp_size = config.vllm_cfg.tensor_parallel_size
    if engine_gpus % tp_size:
        raise InputError(
            f"policy.generation.vllm_cfg.tensor_parallel_size={tp_size} does not divide {engine_gpus} GPUs a node"
        )

    policy = whole
    if engine_nodes < whole.nodes:
        policy = replace(whole, nodes=whole.nodes - engine_nodes)
    elif splits_nodes:
        policy = replace(whole, workers_per_node=whole.workers_per_node - engine_gpus)
    return policy, Placement(engine_nodes, engine_gpus // tp_size, on_gpus=True, threads=whole.threads)
