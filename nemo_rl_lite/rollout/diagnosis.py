"""Explains a mismatch between the sampler's logprobs and the trainer's, by measuring its parts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_rl_lite.batch import Group
from nemo_rl_lite.cluster.model import Model
from nemo_rl_lite.config.schema import PolicyConfig
from nemo_rl_lite.model.heads import LogprobHead
from nemo_rl_lite.ops.sampling import Sampling
from nemo_rl_lite.rollout.episodes import SAMPLER_LOGPROBS, as_groups
from nemo_rl_lite.rollout.rollouts import RolloutPlan, Rollouts
from nemo_rl_lite.utils.event_loop import run_until

SEQUENCES = 64  # sampled again for the measurement, at most


@dataclass(frozen=True)
class Split:
    """Shares of the mean absolute difference of a token's logprob."""

    weights: float
    dtype: float
    remainder: float
    trainer_rounding: float
    sampler_rounding: float


class Distances(NamedTuple):
    """Mean absolute differences of a token's logprob."""

    sampler_to_trainer: float
    trainer_rounding: float  # to float32 arithmetic on the same weights
    sampler_rounding: float  # likewise, for a forward pass in the sampler's dtype


def _sampled(groups: Sequence[Group]) -> Tensor:
    return torch.cat([torch.tensor(values) for group in groups for values in group.values[SAMPLER_LOGPROBS]])


def _computed(policy: Model, groups: Sequence[Group], sampling: Sampling, dtype: torch.dtype | None = None) -> Tensor:
    outputs = policy.forward(groups, LogprobHead(sampling), dtype)
    return torch.cat([output.filtered for of_group in outputs for output in of_group])


def _distance(first: Tensor, second: Tensor) -> float:
    return (first - second).abs().double().mean().item()


def measure_distances(
    policy: Model, groups: Sequence[Group], sampling: Sampling, sampler_dtype: torch.dtype
) -> Distances:
    trained = _computed(policy, groups, sampling)
    trains_in_fp32 = policy.config.precision == "float32" and not policy.config.fp8_cfg.enabled
    exact = trained if trains_in_fp32 else _computed(policy, groups, sampling, torch.float32)
    rounded = exact if sampler_dtype == torch.float32 else _computed(policy, groups, sampling, sampler_dtype)
    return Distances(_distance(_sampled(groups), trained), _distance(trained, exact), _distance(rounded, exact))


def split_error(error: float, policy: Model, rollouts: Rollouts, plan: RolloutPlan) -> Split:
    """Splits a step's `error` by cause. The engines must hold the policy's present weights, and are left asleep.

    The same seeds, sampled with the engines' caches and past them, show what stale weights do. Forward passes in
    float32 and in each side's dtype then show how much of the rest rounding explains.
    """
    count = min(plan.count, SEQUENCES)
    plan = replace(plan, title="Measuring", prompts=plan.prompts[: SEQUENCES // count], count=count, is_rewarded=False)
    sampling = plan.sampling

    def sample(use_cache: bool) -> list[Group]:
        sampled = run_until(rollouts.run(replace(plan, uses_cache=use_cache)))
        return [group for episodes in sampled for group in as_groups(episodes)]

    # Only the step's own rollout had the lag of an asynchronous run, so there its error is the stale one.
    cached = None if rollouts.sampler.overlapped else sample(use_cache=True)
    uncached = sample(use_cache=False)
    rollouts.sampler.sleep()
    fresh, trainer, sampler = measure_distances(policy, uncached, sampling, rollouts.sampler.dtype)
    stale = error if cached is None else _distance(_sampled(cached), _computed(policy, cached, sampling))
    dtype = min(math.hypot(trainer, sampler), fresh)  # the two sides round independently
    return Split(max(0.0, stale - fresh), dtype, fresh - dtype, trainer, sampler)


class _Cause(NamedTuple):
    name: str
    size: float
    meaning: str
    remedy: str


def explain(split: Split, policy: PolicyConfig, other_model: str, lag_remedy: str | None = None) -> str:
    """Lists the causes, with a remedy for the largest. `lag_remedy` is for a run that samples from older weights."""
    stale_remedy = lag_remedy or "policy.generation.vllm_cfg.enable_prefix_caching=false"
    wider = []
    if split.sampler_rounding:
        wider.append("policy.generation.vllm_cfg.precision=float32")
    if split.trainer_rounding:
        wider.append("policy.fp8_cfg.enabled=false" if policy.fp8_cfg.enabled else "policy.precision=float32")
    rounding = (
        f"rounding moves the sampler by {split.sampler_rounding:.2g} and the trainer by {split.trainer_rounding:.2g}"
    )
    causes = [
        _Cause(
            "weights", split.weights, "it sampled from older weights, or from a cache that they filled", stale_remedy
        ),
        _Cause("dtype", split.dtype, rounding, " and ".join(wider)),
        _Cause("remainder", split.remainder, "the two compute the model differently", other_model),
    ]
    main = max(causes, key=lambda cause: cause.size)
    lines = [f"  {cause.name}: {cause.size:.2g} ({cause.meaning})" for cause in causes]
    return "\n".join([*lines, f"  The main cause is {main.name}. Try {main.remedy}"])
