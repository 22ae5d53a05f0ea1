"""GRPO's keys. docs/grpo.md explains them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from nemo_rl_lite.config.base import Count, CountOrZero, NonNegative, Number, Positive, Section
from nemo_rl_lite.config.generation import GenerationConfig
from nemo_rl_lite.config.rollout import FORMER_FORMAT_PATTERN, RolloutSettings
from nemo_rl_lite.config.schema import PolicyConfig, Precision, Reference, RunConfig


class AsyncConfig(Section):
    enabled: bool = False
    """Sample ahead of training."""
    max_trajectory_age_steps: Count = 1
    """By how many steps a token's weights may trail those that it is trained on."""
    in_flight_weight_updates: bool = False
    """Refit in the middle of replies; false lets those under way finish first."""

    @property
    def is_one_step(self) -> bool:
        """Whether each rollout is sampled from one version of the weights, so that the run repeats."""
        return self.max_trajectory_age_steps == 1 and not self.in_flight_weight_updates


class GRPOSection(RolloutSettings):
    num_prompts_per_step: Count = 8
    """Examples in one step."""
    num_generations_per_prompt: Annotated[Count, Field(ge=2)] = 8
    """Completions sampled for each prompt."""
    updates_per_rollout: Count = 1
    """Passes over each step's completions."""
    normalize_rewards: bool = True
    """Divide advantages by the group's standard deviation."""
    normalize_each_reward: bool = False
    """Compute an advantage from each reward apart, and add those with the rewards' weights."""
    use_leave_one_out_baseline: bool = True
    """Compare a reward with the others' mean, not the whole group's."""
    use_dynamic_sampling: bool = False
    """Replace groups whose rewards are all equal."""
    dynamic_sampling_max_gen_batches: Count = 10
    """Most batches to sample for one step."""
    overlong_filtering: bool = False
    """Do not train on completions that were cut off."""
    overlong_buffer_fraction: Annotated[Number, Field(ge=0, le=1)] = 0.0
    """Penalize an episode that reaches into this last share of `policy.generation.max_new_tokens`."""
    overlong_buffer_penalty: NonNegative = 1.0
    """The penalty at that length. It grows linearly from 0."""
    num_logged_samples: CountOrZero = 8
    """Completions of each step in `samples.jsonl`."""
    logprob_error_threshold: Annotated[Number, Field(ge=1)] | None = None
    """The `token_mult_prob_error` that brings the warning; null is 1.001 or 1.05."""
    async_grpo: AsyncConfig = AsyncConfig()


class LossConfig(Section):
    reference_policy_kl_penalty: NonNegative = 0.01
    """Weight of the KL term; 0 needs no reference."""
    ratio_clip_min: Annotated[NonNegative, Field(le=1)] = 0.2
    """The ratio is clipped at 1 minus this."""
    ratio_clip_max: NonNegative = 0.2
    """The ratio is clipped at 1 plus this."""
    token_level_loss: bool = True
    """Average over tokens; false averages each completion first."""
    fixed_length_normalizer: Count | None = None
    """Instead, count each completion as this many tokens."""
    sequence_level_importance_ratios: bool = False
    """One ratio for each completion."""
    use_importance_sampling_correction: bool | None = None
    """Weigh tokens by the trainer's probability over the sampler's; null is only when asynchronous."""
    truncated_importance_sampling_ratio: Positive | None = 2.0
    """The cap on that weight; null is none."""
    importance_ratio_mask: Literal["token", "sequence"] | None = None
    """Drop each `token`, or each `sequence` by its geometric mean, whose weight is out of the bounds below."""
    importance_ratio_min: NonNegative = 0.5
    """The lowest weight that is kept."""
    importance_ratio_max: Positive = 5.0
    """The highest."""
    use_cispo: bool = False
    """Cap the ratio at 1 plus `ratio_clip_max` as a weight, in place of clipping."""
    entropy_coef: NonNegative | None = None
    """Weight of an entropy bonus; 0 only logs the entropy, and null does not compute it."""

    @model_validator(mode="after")
    def _bounds_hold_one(self) -> Self:
        if not self.importance_ratio_min <= 1 <= self.importance_ratio_max:
            raise ValueError("1 must lie between importance_ratio_min and importance_ratio_max")
        return self


class RouterReplayConfig(Section):
    enabled: bool = False
    """Train a mixture (MoE) with the experts that the sampler chose. See docs/experts.md."""


class GRPOPolicyConfig(PolicyConfig):
    router_replay: RouterReplayConfig = RouterReplayConfig()
    precision: Precision = "bfloat16"
    train_global_batch_size: Count | None = None  # type: ignore[assignment]
    generation: GenerationConfig = GenerationConfig()


class GRPOConfig(RunConfig):
    algorithm = "grpo"

    policy: GRPOPolicyConfig = GRPOPolicyConfig()
    grpo: GRPOSection = GRPOSection()
    loss_fn: LossConfig = LossConfig()

    @property
    def examples_per_step(self) -> int:
        return self.grpo.num_prompts_per_step

    @property
    def main_metric(self) -> str:
        return "validation/reward"

    @property
    def reference(self) -> Reference:
        return "resident" if self.loss_fn.reference_policy_kl_penalty > 0 else None

    @property
    def generation(self) -> GenerationConfig:
        return self.policy.generation

    @property
    def overlaps_sampling(self) -> bool:
        return self.grpo.async_grpo.enabled

    @property
    def minibatches(self) -> int:
        rollout = self.grpo.num_prompts_per_step * self.grpo.num_generations_per_prompt
        return rollout // (self.policy.train_global_batch_size or rollout)

    @property
    def data_keys(self) -> tuple[str, ...]:
        return ("grpo.tools",)

    @property
    def logprob_error_limit(self) -> float:
        return self.grpo.logprob_error_threshold or super().logprob_error_limit

    @property
    def former_defaults(self) -> dict[str, Any]:
        return {"grpo.format_pattern": FORMER_FORMAT_PATTERN}

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        rollout = self.grpo.num_prompts_per_step * self.grpo.num_generations_per_prompt
        if rollout % (self.policy.train_global_batch_size or rollout):
            raise ValueError(
                f"policy.train_global_batch_size: in GRPO it must divide the whole rollout of {rollout} completions, "
                "which grpo.num_prompts_per_step and grpo.num_generations_per_prompt set"
            )
        if self.grpo.overlong_buffer_fraction and self.grpo.turn_limit > 1:
            raise ValueError("grpo.overlong_buffer_fraction is for episodes of one turn; use a reward of your own")
        if self.grpo.async_grpo.enabled and self.loss_fn.use_importance_sampling_correction is False:
            raise ValueError("grpo.async_grpo samples from older weights, and needs use_importance_sampling_correction")
        return self
