"""Decides from a run's settings whether its sampler may be exact. docs/exact.md gives the reasons at length."""

from nemo_rl_lite.config.generation import GenerationConfig
from nemo_rl_lite.config.schema import PolicyConfig
from nemo_rl_lite.model.dtypes import DTYPES
from nemo_rl_lite.utils.errors import InputError

KEY = "policy.generation.exact"
# Arguments of vLLM that change or replace its model, which the exact sampler would ignore.
_MODEL_ARGUMENTS = (
    "quantization",
    "kv_cache_dtype",
    "speculative_config",
    "compilation_config",
    "attention_backend",
    "attention_config",
    "logits_processors",
    "async_scheduling",
    "cpu_offload_gb",
    "model_impl",
    "load_format",
    "model_loader_extra_config",
    "hf_overrides",
)


def settings_obstacle(policy: PolicyConfig, generation: GenerationConfig) -> str | None:
    """Returns the setting that rules out an exact sampler and why, or None."""
    engine = generation.vllm_cfg
    if policy.dtensor_cfg.tensor_parallel_size > 1:
        return "under policy.dtensor_cfg.tensor_parallel_size, the trainer sums its matmuls in parts"
    if engine.tensor_parallel_size > 1:
        return "under policy.generation.vllm_cfg.tensor_parallel_size, the engine sums its matmuls in parts"
    if policy.fp8_cfg.enabled:
        return "under policy.fp8_cfg.enabled, the trainer multiplies in FP8 and the engine does not"
    if policy.compile:
        return "under policy.compile, the compiler chooses kernels and roundings by the batch's shape"
    if engine.enforce_eager is False:
        return "under policy.generation.vllm_cfg.enforce_eager=false, vLLM compiles its own model"
    if engine.precision and DTYPES[engine.precision].compute != DTYPES[policy.precision].compute:
        return f"policy.generation.vllm_cfg.precision={engine.precision} is not the policy's compute dtype"
    for name in _MODEL_ARGUMENTS:
        if generation.vllm_kwargs.get(name) not in (None, False, "auto", {}):
            return f"policy.generation.vllm_kwargs.{name} is for vLLM's own model"
    return None


def why_not_exact(policy: PolicyConfig, generation: GenerationConfig, on_gpus: bool) -> str | None:
    """Returns why a run does not try to sample exactly, or None if it does."""
    if generation.exact is False:
        return f"{KEY}=false"
    obstacle = settings_obstacle(policy, generation)
    if obstacle is None and on_gpus and generation.exact == "auto":
        return f"on GPUs it takes {KEY}=true"
    return obstacle


def refuse_if_required(generation: GenerationConfig, obstacle: str | None) -> None:
    """Raises InputError if there is an obstacle, and the user has asked for exactness."""
    if obstacle and generation.exact is True:
        raise InputError(f"{KEY}=true cannot hold: {obstacle}. With {KEY}=auto the run goes on without it")
