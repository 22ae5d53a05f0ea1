"""Decides which workers go where. It refuses what the cluster does not have, since Ray would wait for it for ever."""

from dataclasses import dataclass, replace

from nemo_rl_lite.config.generation import GenerationConfig
from nemo_rl_lite.config.schema import ClusterConfig
from nemo_rl_lite.utils.errors import InputError


@dataclass(frozen=True)
class Placement:
    nodes: int
    workers_per_node: int
    on_gpus: bool
    threads: int  # for each process; more threads than cores slow everything sharply

    @property
    def size(self) -> int:
        return self.nodes * self.workers_per_node

    def __str__(self) -> str:
        return f"{self.size} on {'GPUs' if self.on_gpus else f'CPUs, {self.threads} thread(s) each'}"


def plan_placement(config: ClusterConfig, node_resources: list[dict[str, float]]) -> Placement:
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


def split_placement(whole: Placement, config: GenerationConfig, overlapped: bool) -> tuple[Placement, Placement]:
    """The policy's share and the engines'. The policy has the first of the nodes, and the engines the last."""
    colocated, resources, width = (
        config.colocated.enabled,
        config.colocated.resources,
        config.vllm_cfg.tensor_parallel_size,
    )
    key, nodes = "policy.generation.colocated", resources.num_nodes or whole.nodes
    if nodes > whole.nodes:
        raise InputError(f"{key}.resources.num_nodes asks for {nodes} of cluster.num_nodes, which is {whole.nodes}")
    own_nodes = nodes < whole.nodes
    policy = replace(whole, nodes=whole.nodes - nodes) if own_nodes else whole

    if not whole.on_gpus:
        if resources.gpus_per_node:
            raise InputError(
                f"{key}.resources.gpus_per_node asks for {resources.gpus_per_node} GPUs, but the run has 0"
            )
        halves = 1 if own_nodes or (colocated and not overlapped) else 2  # those who take turns each use every core
        threads = whole.threads * whole.workers_per_node // (halves * config.cpu_replicas * width)
        policy = replace(policy, threads=max(1, whole.threads // halves))
        return policy, Placement(nodes, config.cpu_replicas, False, max(1, threads))

    if colocated and overlapped:
        raise InputError(f"grpo.async_grpo generates while it trains, so on GPUs it needs {key}.enabled=false")
    gpus = resources.gpus_per_node or (whole.workers_per_node if colocated or own_nodes else 0)
    splits_nodes = not (colocated or own_nodes)
    if not 0 < gpus <= whole.workers_per_node - splits_nodes:
        raise InputError(
            f"{key}.resources.gpus_per_node is {resources.gpus_per_node or 'not set'}, of {whole.workers_per_node} "
            "GPUs a node; generation and training each need some, unless resources.num_nodes gives it whole nodes"
        )
    if gpus % width:
        raise InputError(f"policy.generation.vllm_cfg.tensor_parallel_size={width} does not divide {gpus} GPUs a node")
    if splits_nodes:
        policy = replace(policy, workers_per_node=whole.workers_per_node - gpus)
    return policy, Placement(nodes, gpus // width, True, whole.threads)
