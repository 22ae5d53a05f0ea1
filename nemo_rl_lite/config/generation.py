"""The `policy.generation` section, for algorithms that sample. docs/generation.md explains it."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from nemo_rl_lite.config.base import Count, CountOrZero, Name, Number, Positive, Section

Share = Annotated[Positive, Field(le=1)]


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
    cpu_kv_cache_mib: Count = 2048
    """The most that vLLM's KV cache takes on a CPU. It takes less if a step cannot fill that."""


class GenerationConfig(Section):
    backend: Literal["auto", "vllm", "transformers"] = "auto"
    """`auto`, `vllm` or `transformers`."""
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
