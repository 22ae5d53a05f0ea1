"""Estimates a job's GPU memory, host memory and disk, from its config and the model's. It reads no weights or data."""

import math
from dataclasses import dataclass, field

from nemo_rl_lite.config.generation import GenerationConfig
from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.generation.builtin.sequence import CACHE_TOKENS
from nemo_rl_lite.model.dtypes import DTYPES
from nemo_rl_lite.model.footprint import FILLED_SHARE, Footprint
from nemo_rl_lite.model.sizes import ModelSizes
from nemo_rl_lite.model.weight_files import SHARD_BYTES
from nemo_rl_lite.ops.logprobs import GPU_CHUNK_ELEMENTS

GIB = 2**30
USABLE_SHARE = 0.9  # of a GPU; the rest goes to CUDA's contexts, NCCL and fragmentation
_CHECKPOINT_BYTES = 12  # for a trained parameter: its weight and two moments, in fp32
_PROCESS_BYTES = 2 * GIB  # an allowance for a worker's libraries
_PINNED_EXCESS = 1.5  # torch rounds each pinned block up to a power of two
_ENGINE_WORKING_BYTES = 2 * GIB  # an allowance for vLLM's activations and CUDA graphs
_DIVERGENCE_CHUNKS = 2  # of fp32 logits, beyond those that a head without a teacher holds

Parts = dict[str, float]  # in bytes


@dataclass(frozen=True)
class Hardware:
    """The training workers and their GPUs."""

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
        """The larger of the two, since an engine is asleep while the policy trains, or else on GPUs of its own."""
        return max(sum(self.training.values()), sum(self.engine.values())) if self.hardware.gpu_bytes else 0

    @property
    def host_peak(self) -> float:
        return sum(self.host_throughout.values()) + max(self.host_phases.values())

    @property
    def disk_peak(self) -> float:
        return sum(self.disk.values())

    @property
    def fits(self) -> bool:
        """Whether it fits on the GPUs. The config says nothing of the host's memory or the disk."""
        return self.gpu_peak <= USABLE_SHARE * (self.hardware.gpu_bytes or 0) and not self.starves_engine


def checkpoint_bytes(config: RunConfig, model: ModelSizes) -> int:
    return _CHECKPOINT_BYTES * model.trained if config.checkpointing.enabled else 0


def export_bytes(config: RunConfig, model: ModelSizes) -> int:
    may_need_fp32 = config.policy.dtensor_cfg.lora_cfg.enabled  # to keep a small update
    return (4 if may_need_fp32 else DTYPES[config.policy.precision].layers.itemsize) * model.weights


def disk_parts(config: RunConfig, model: ModelSizes, steps: int | None) -> Parts:
    """Estimates the disk. Without `steps` a run is taken to be long; if it keeps every checkpoint, one is counted."""
    saving = config.retention
    saves = math.ceil(steps / saving.save_period) if steps else None
    count = saves or 1
    if saving.keep_top_k:
        # The best, the latest if it is not among them, and one that is being written.
        most = saving.keep_top_k + bool(saving.metric_name) + 1
        count = min(most, saves or most)
    return {"checkpoints": count * checkpoint_bytes(config, model), "model": export_bytes(config, model)}


@dataclass(frozen=True)
class _EnginePlan:
    parts: Parts = field(default_factory=dict)
    is_starved: bool = False
    on_first_node: int = 0
    readers: int = 0  # engines that hold the whole model in host memory while they load
    is_colocated: bool = False


def _plan_engine(config: RunConfig, generation: GenerationConfig, model: ModelSizes, hardware: Hardware) -> _EnginePlan:
    settings = generation.vllm_cfg
    dtype = DTYPES[settings.precision or config.policy.precision].compute
    value_bytes = dtype.itemsize / settings.tensor_parallel_size
    weights = value_bytes * model.weights
    token_bytes = value_bytes * model.cached_values
    is_colocated = bool(hardware.gpu_bytes) and generation.colocated.enabled
    on_our_gpus = hardware.per_node if is_colocated else 0
    count = on_our_gpus if hardware.gpu_bytes else generation.cpu_replicas

    uses_vllm = generation.backend != "transformers" and config.cluster.launcher != "local"
    if not uses_vllm:
        parts = {"weights": weights, "KV cache": CACHE_TOKENS * token_bytes}
        return _EnginePlan(parts, False, count, count, is_colocated)
    if not hardware.gpu_bytes:
        return _EnginePlan({"weights": weights, "KV cache": settings.cpu_kv_cache_mib * 2**20}, False, count)
    cache = settings.gpu_memory_utilization * hardware.gpu_bytes - weights - _ENGINE_WORKING_BYTES
    parts = {"weights": weights, "KV cache": max(0, cache), "temporary": _ENGINE_WORKING_BYTES}
    is_starved = cache < config.policy.max_total_sequence_length * token_bytes
    return _EnginePlan(parts, is_starved, count, 0, is_colocated)


def _teacher_bytes(config: RunConfig, teacher: ModelSizes | None, workers: int) -> tuple[float, float]:
    """Returns each worker's shard of a teacher, and what it needs beside that to compare the two heads."""
    if teacher is None:
        return 0, 0
    compute_bytes = DTYPES[config.policy.precision].compute.itemsize
    shard = (compute_bytes * sum(teacher.layer_weights) + 4 * teacher.root_weights) / workers
    head = compute_bytes * teacher.head_weights / config.policy.dtensor_cfg.tensor_parallel_size
    return shard, head + _DIVERGENCE_CHUNKS * 4 * GPU_CHUNK_ELEMENTS


def make_plan(
    config: RunConfig, model: ModelSizes, hardware: Hardware, steps: int | None, teacher: ModelSizes | None = None
) -> Plan:
    policy = config.policy
    teacher_shard, teacher_bytes = _teacher_bytes(config, teacher, hardware.workers)
    offloads_teacher = bool(config.teacher_settings and config.teacher_settings.offloaded)
    if not offloads_teacher:
        teacher_bytes += teacher_shard
    left = int((hardware.gpu_bytes or 0) - teacher_bytes / FILLED_SHARE)
    footprint = Footprint(model, policy, config.reference, hardware.workers, left)
    tokens = max(policy.sequence_packing.train_mb_tokens, config.unsplit_sequences * policy.max_total_sequence_length)
    training = footprint.peak(tokens) | ({"teacher": teacher_bytes} if teacher else {})
    engine = _plan_engine(config, config.generation, model, hardware) if config.generation else _EnginePlan()

    offloaded = footprint.offloaded
    if engine.is_colocated:
        offloaded = offloaded | {"weights", "optimizer", "reference"}
    in_host_memory = hardware.per_node * sum(footprint.state[name] for name in offloaded)
    if offloads_teacher or engine.is_colocated:
        in_host_memory += hardware.per_node * teacher_shard
    throughout: Parts = {"processes": (1 + hardware.per_node + engine.on_first_node) * _PROCESS_BYTES}
    if hardware.gpu_bytes:
        throughout["offloaded"] = _PINNED_EXCESS * in_host_memory
        if engine.is_colocated and policy.dtensor_cfg.lora_cfg.enabled:  # a refit does not bring frozen weights back
            throughout["engines"] = _PINNED_EXCESS * engine.on_first_node * engine.parts["weights"]
    else:
        throughout["workers"] = hardware.per_node * sum(training.values()) + in_host_memory
        throughout["engines"] = engine.on_first_node * sum(engine.parts.values())
    streamed = 4 * max([model.root_weights, *model.layer_weights])  # the most that is read or gathered at once
    phases = {
        "load": max(engine.readers * 4 * model.weights, streamed),
        "save": checkpoint_bytes(config, model) * hardware.per_node / hardware.workers,
        "export": min(export_bytes(config, model), SHARD_BYTES + streamed),
    }
    return Plan(
        hardware=hardware,
        pack_tokens=tokens,
        recomputed_layers=footprint.recomputed_layers(tokens),
        training=training,
        engine=engine.parts,
        starves_engine=engine.is_starved,
        host_throughout=throughout,
        host_phases=phases,
        disk=disk_parts(config, model, steps),
    )
