"""GRPO's keys. docs/grpo.md explains them."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from nemo_rl_lite.config.base import Count, CountOrZero, Fraction, Name, NonNegative, Number, Positive, Section
from nemo_rl_lite.config.schema import PolicyConfig, Precision, RunConfig, ScheduleConfig

Share = Annotated[Positive, Field(le=1)]


class AsyncConfig(Section):
    enabled: bool = False


class GRPOSection(ScheduleConfig):
    num_prompts_per_step: Count = 8
    num_generations_per_prompt: Annotated[Count, Field(ge=2)] = 8
    updates_per_rollout: Count = 1
    normalize_rewards: bool = True
    use_leave_one_out_baseline: bool = True
    use_dynamic_sampling: bool = False
    dynamic_sampling_max_gen_batches: Count = 10
    overlong_filtering: bool = False
    rewards: Annotated[list[Name], Field(min_length=1)] = ["math"]
    reward_weights: list[Number] | None = None
    reward_timeout_seconds: Positive = 30.0
    format_pattern: Name = r"\s*<think>.+?</think>\s*<answer>.+?</answer>\s*"
    environment: Name | None = None
    max_rollout_turns: Count = 1
    num_logged_samples: CountOrZero = 8
    logprob_error_threshold: Annotated[Number, Field(ge=1)] | None = None
    async_grpo: AsyncConfig = AsyncConfig()

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
            raise ValueError(f"reward_weights has {len(self.reward_weights)} entries for {len(self.rewards)} reward(s)")
        if bool(self.environment) != (self.max_rollout_turns > 1):
            raise ValueError("an environment and a max_rollout_turns above 1 need each other; set both or neither")
        return self


class LossConfig(Section):
    reference_policy_kl_penalty: NonNegative = 0.01
    ratio_clip_min: Fraction = 0.2
    ratio_clip_max: NonNegative = 0.2
    token_level_loss: bool = True
    fixed_length_normalizer: Count | None = None
    sequence_level_importance_ratios: bool = False
    use_importance_sampling_correction: bool | None = None
    truncated_importance_sampling_ratio: Positive | None = 2.0


class GenerationResources(Section):
    num_nodes: Count | None = None
    gpus_per_node: Count | None = None


class ColocationConfig(Section):
    enabled: bool = True
    resources: GenerationResources = GenerationResources()

    @model_validator(mode="after")
    def _resources_are_its_own(self) -> Self:
        if self.enabled and self.resources != GenerationResources():
            raise ValueError("resources are for generation that is not colocated; set its enabled to false")
        return self


class VllmConfig(Section):
    precision: Literal["float32", "bfloat16"] | None = None
    tensor_parallel_size: Count = 1
    gpu_memory_utilization: Share = 0.5
    enable_prefix_caching: bool = True
    cpu_kv_cache_mib: Count = 2048


class GenerationConfig(Section):
    backend: Literal["auto", "vllm", "transformers"] = "auto"
    temperature: Annotated[Number, Field(ge=0.01)] = 1.0  # vLLM raises any lower one to this
    top_p: Share = 1.0
    top_k: Count | None = None
    max_new_tokens: Count = 256
    stop_strings: list[Name] | None = None
    cpu_replicas: Count = 1
    refit_bucket_mib: Positive = 64.0
    colocated: ColocationConfig = ColocationConfig()
    vllm_cfg: VllmConfig = VllmConfig()


class GRPOPolicyConfig(PolicyConfig):
    precision: Precision = "bfloat16"
    train_global_batch_size: Count | None = None  # type: ignore[assignment]
    generation: GenerationConfig = GenerationConfig()


class GRPOConfig(RunConfig):
    algorithm = "grpo"

    policy: GRPOPolicyConfig = GRPOPolicyConfig()
    grpo: GRPOSection = GRPOSection()
    loss_fn: LossConfig = LossConfig()

    @property
    def rows_per_step(self) -> int:
        return self.grpo.num_prompts_per_step

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        rollout = self.grpo.num_prompts_per_step * self.grpo.num_generations_per_prompt
        if self.policy.train_global_batch_size not in (None, rollout):
            raise ValueError(
                f"policy.train_global_batch_size: in GRPO an update takes the whole rollout of {rollout} completions; "
                "set grpo.num_prompts_per_step and grpo.num_generations_per_prompt instead"
            )
        if self.grpo.async_grpo.enabled and self.loss_fn.use_importance_sampling_correction is False:
            raise ValueError("grpo.async_grpo samples from older weights, and needs use_importance_sampling_correction")
        return self
