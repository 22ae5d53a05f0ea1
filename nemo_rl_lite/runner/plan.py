"""Estimates a job's GPU memory, host memory and disk, from its config and the model's. It reads no weights or data."""

import math
from dataclasses import dataclass

from nemo_rl_lite.algorithms.grpo.config import GRPOConfig
from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.generation.transformers_engine import CACHE_TOKENS
from nemo_rl_lite.model.dtypes import DTYPES
from nemo_rl_lite.model.footprint import Footprint
from nemo_rl_lite.model.sizes import ModelSizes

GIB = 2**30
USABLE_SHARE = 0.9  # of a GPU; the rest goes to CUDA's contexts, NCCL and fragmentation
_CHECKPOINT_BYTES = 12  # for a trained parameter: its weight and two moments, in fp32
_PROCESS_BYTES = 2 * GIB  # an allowance for a worker's libraries
_PINNED_EXCESS = 1.5  # torch rounds each pinned block up to a power of two
_ENGINE_WORKING_BYTES = 2 * GIB  # an allowance for vLLM's activations and CUDA graphs

Parts = dict[str, float]  # in bytes


@dataclass(frozen=True)
class Hardware:
    """The policy's workers."""

    workers: int
    per_node: int
    gpu_bytes: int | None  # None on CPUs


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    pack_tokens: int
    recomputed_layers: int
    training: Parts  # one worker's memory at a step's peak
    engine: Parts  # on one GPU, while it samples
    starves_engine: bool  # its share of the GPU leaves no KV cache for the longest sequence
    host_throughout: Parts  # on the first node, which holds the most
    host_phases: Parts  # each comes on top of that, one at a time
    disk: Parts

    @property
    def gpu_peak(self) -> float:
        """An engine is asleep while the policy trains, or else on GPUs of its own."""
        return max(sum(self.training.values()), sum(self.engine.values())) if self.hardware.gpu_bytes else 0

    @property
    def host_peak(self) -> float:
        return sum(self.host_throughout.values()) + max(self.host_phases.values())

    @property
    def disk_peak(self) -> float:
        return sum(self.disk.values())

    @property
    def fits(self) -> bool:
        """On the GPUs. The config says nothing of the host's memory or the disk."""
        return self.gpu_peak <= USABLE_SHARE * (self.hardware.gpu_bytes or 0) and not self.starves_engine


def checkpoint_bytes(config: RunConfig, model: ModelSizes) -> int:
    return config.checkpointing.enabled * _CHECKPOINT_BYTES * model.trained


def export_bytes(config: RunConfig, model: ModelSizes) -> int:
    return DTYPES[config.policy.precision].layers.itemsize * model.weights


def disk_parts(config: RunConfig, model: ModelSizes, steps: int | None) -> Parts:
    """With no number of `steps`, a run is taken to be long. If it also keeps every checkpoint, one is counted."""
    saving = config.checkpointing
    saves = math.ceil(steps / saving.save_period) if steps else None
    count = saves or 1
    if saving.keep_top_k:
        # The best, the latest if it is not among them, and one that is being written.
        most = saving.keep_top_k + bool(saving.metric_name) + 1
        count = min(most, saves or most)
    return {"checkpoints": count * checkpoint_bytes(config, model), "model": export_bytes(config, model)}


def _uses_vllm(config: GRPOConfig) -> bool:
    return config.policy.generation.backend != "transformers" and config.cluster.launcher != "local"


def _engine(config: GRPOConfig, model: ModelSizes, gpu_bytes: int | None) -> tuple[Parts, bool]:
    """An engine's memory, and whether that is too little."""
    settings = config.policy.generation.vllm_cfg
    value_bytes = DTYPES[settings.precision or config.policy.precision].compute.itemsize / settings.tensor_parallel_size
    weights, token_bytes = value_bytes * model.weights, value_bytes * model.cached_values
    if not _uses_vllm(config):
        return {"weights": weights, "KV cache": CACHE_TOKENS * token_bytes}, False
    if not gpu_bytes:
        return {"weights": weights, "KV cache": settings.cpu_kv_cache_mib * 2**20}, False
    cache = settings.gpu_memory_utilization * gpu_bytes - weights - _ENGINE_WORKING_BYTES
    parts = {"weights": weights, "KV cache": max(0, cache), "temporary": _ENGINE_WORKING_BYTES}
    return parts, cache < config.policy.max_total_sequence_length * token_bytes


def make_plan(config: RunConfig, model: ModelSizes, hardware: Hardware, steps: int | None) -> Plan:
    policy, gpu_bytes = config.policy, hardware.gpu_bytes
    footprint = Footprint(model, policy, config.reference, hardware.workers, gpu_bytes or 0)
    tokens = max(policy.sequence_packing.train_mb_tokens, config.unsplit_sequences * policy.max_total_sequence_length)
    training, offloaded = footprint.peak(tokens), footprint.offloaded
    engine: Parts = {}
    is_starved = False
    readers, engines_here = 1, 0  # the first worker reads the whole model
    if isinstance(config, GRPOConfig):
        generation = config.policy.generation
        engine, is_starved = _engine(config, model, gpu_bytes)
        engines_here = hardware.per_node * generation.colocated.enabled if gpu_bytes else generation.cpu_replicas
        readers = 1 if _uses_vllm(config) else max(1, engines_here)
        if gpu_bytes and generation.colocated.enabled:
            offloaded = offloaded | {"weights", "optimizer", "reference"}

    throughout: Parts = {"processes": (1 + hardware.per_node + engines_here) * _PROCESS_BYTES}
    in_host_memory = hardware.per_node * sum(footprint.state[name] for name in offloaded)
    if gpu_bytes:
        throughout["offloaded"] = _PINNED_EXCESS * in_host_memory
    else:
        throughout["workers"] = hardware.per_node * sum(training.values()) + in_host_memory
        throughout["engines"] = engines_here * sum(engine.values())
    phases = {
        "load": readers * 4 * model.weights,
        "save": checkpoint_bytes(config, model) * hardware.per_node / hardware.workers,
        "export": export_bytes(config, model),
    }
    recomputed = footprint.recomputed_layers(tokens)
    disk = disk_parts(config, model, steps)
    return Plan(hardware, tokens, recomputed, training, engine, is_starved, throughout, phases, disk)
