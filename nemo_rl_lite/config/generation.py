"""The `policy.generation` section, for algorithms that sample. docs/generation.md explains it."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from nemo_rl_lite.config.base import Count, CountOrZero, Name, Number, Positive, Section

Share = Annotated[Positive, Field(le=1)]

_FIXED = "none, as the trainer relies on its value"
# The arguments of vLLM that `vllm_kwargs` may not set, and the key that does.
OWN_VLLM_ARGUMENTS = {
    "model": "policy.model_name",
    "revision": "policy.revision",
    "tokenizer": "policy.tokenizer.name",
    "tokenizer_revision": "policy.tokenizer.revision",
    "max_model_len": "policy.max_total_sequence_length",
    "dtype": "policy.generation.vllm_cfg.precision",
    "tensor_parallel_size": "policy.generation.vllm_cfg.tensor_parallel_size",
    "gpu_memory_utilization": "policy.generation.vllm_cfg.gpu_memory_utilization",
    "enable_prefix_caching": "policy.generation.vllm_cfg.enable_prefix_caching",
    "enforce_eager": "policy.generation.vllm_cfg.enforce_eager",
    "enable_sleep_mode": "policy.generation.colocated.enabled",
    "enable_lora": "policy.dtensor_cfg.lora_cfg.enabled",
    "override_generation_config": "policy.generation.temperature, top_p or top_k",
    **dict.fromkeys(["generation_config", "logprobs_mode", "weight_transfer_config", "worker_extension_cls"], _FIXED),
    **dict.fromkeys(["pipeline_parallel_size", "data_parallel_size", "distributed_executor_backend"], _FIXED),
}


class GenerationResources(Section):
    num_nodes: Count | None = None
    """Otherwise, how many of the nodes are theirs; null is a part of each."""
    gpus_per_node: Count | None = None
    """And how many GPUs on each."""


class ColocationConfig(Section):
    enabled: bool = True
    """The engines share the policy's GPUs."""
    resources: GenerationResources = GenerationResources()

    @model_validator(mode="after")
    def _resources_are_its_own(self) -> Self:
        if self.enabled and self.resources != GenerationResources():
            raise ValueError("resources are for generation that is not colocated; set its enabled to false")
        return self


class VllmConfig(Section):
    precision: Literal["float32", "bfloat16"] | None = None
    """The sampler's dtype, `float32` or `bfloat16`; null follows the policy."""
    tensor_parallel_size: Count = 1
    """GPUs, or CPU processes, for one replica."""
    gpu_memory_utilization: Share = 0.5
    """The share of a GPU that vLLM takes."""
    enable_prefix_caching: bool = True
    """Let vLLM compute a shared prompt once."""
    enforce_eager: bool | None = None
    """Run vLLM without compiling and CUDA graphs; null does so on CPUs and when exact."""
    cpu_kv_cache_mib: Count = 2048
    """The most that vLLM's KV cache takes on a CPU. It takes less if a step cannot fill that."""


class GenerationConfig(Section):
    backend: Literal["auto", "vllm", "transformers"] = "auto"
    """`auto`, `vllm` or `transformers`."""
    exact: Literal["auto"] | bool = "auto"
    """Give the trainer's logprobs to the bit. `auto` does on CPUs where it can; `true` insists. See docs/exact.md."""
    temperature: Annotated[Number, Field(ge=0.01)] = 1.0  # vLLM raises any lower one to this
    """At least 0.01."""
    top_p: Share = 1.0
    """1 keeps every token."""
    top_k: Count | None = None
    """Null keeps every token."""
    max_new_tokens: Count = 256
    """Most tokens in one reply."""
    stop_strings: list[Name] | None = None
    """A list of texts that end a reply."""
    stop_token_ids: list[CountOrZero] | None = None
    """Tokens that end a reply, beside those of the model's generation config and its chat template."""
    cpu_replicas: Count = 1
    """Engines on each node when there are no GPUs."""
    refit_bucket_mib: Positive = 64.0
    """Weights sent at a time."""
    colocated: ColocationConfig = ColocationConfig()
    vllm_cfg: VllmConfig = VllmConfig()
    vllm_kwargs: dict[str, Any] = {}
    """Further arguments of `vllm.LLM`, such as `max_num_seqs`."""

    @field_validator("exact", mode="plain")
    @classmethod
    def _is_one_of_three(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = {"auto": "auto", "true": True, "false": False}.get(value.lower())
        if value != "auto" and not isinstance(value, bool):
            raise ValueError("should be auto, true or false")
        return value

    @field_validator("vllm_kwargs")
    @classmethod
    def _leaves_our_arguments_alone(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        for name, key in OWN_VLLM_ARGUMENTS.items():
            if name in arguments:
                raise ValueError(f"{name} is set by the run; the key that changes it is {key}")
        return arguments
