"""Explains a gap between the sampler's logprobs and the trainer's, by measuring its parts."""

import math
from dataclasses import dataclass

from nemo_rl_lite.algorithms.grpo.config import GRPOConfig
from nemo_rl_lite.batch import Group
from nemo_rl_lite.cluster.model import Policy
from nemo_rl_lite.data.records import Prompt
from nemo_rl_lite.ops.sampling import Sampling
from nemo_rl_lite.rollout.episodes import Rollouts, as_group

SEQUENCES = 64  # sampled again for the measurement, at most


@dataclass(frozen=True)
class Split:
    """Shares of the mean absolute difference of a token's logprob."""

    weights: float
    dtype: float
    remainder: float
    trainer_rounding: float
    sampler_rounding: float


def split_error(
    error: float, policy: Policy, rollouts: Rollouts, stream: tuple[int, ...], prompts: list[Prompt], sampling: Sampling
) -> Split:
    """The engines must hold the policy's present weights.

    The same seeds, sampled with the engines' caches and past them, show what stale weights do. Forward passes in
    float32 and in each side's dtype then show how much of the rest rounding explains.
    """
    config = rollouts.config.grpo
    count = min(config.num_generations_per_prompt, SEQUENCES)

    def sample(use_cache: bool) -> list[Group]:
        groups = rollouts.sample(stream, prompts[: SEQUENCES // count], count, sampling, use_cache)
        return [as_group(episodes, [0.0] * count) for episodes in groups]

    # Only the step's own rollout had the lag of an asynchronous run, so there its error is the stale one.
    cached = None if config.async_grpo.enabled else sample(use_cache=True)
    uncached = sample(use_cache=False)
    rollouts.sampler.sleep()
    fresh, trainer, sampler = policy.distances(uncached, sampling, rollouts.sampler.dtype)
    stale = error if cached is None else policy.distances(cached, sampling, None)[0]
    dtype = min(math.hypot(trainer, sampler), fresh)  # the two sides round independently
    return Split(max(0.0, stale - fresh), dtype, fresh - dtype, trainer, sampler)


def explain(split: Split, config: GRPOConfig, backend: str) -> str:
    stale = "policy.generation.vllm_cfg.enable_prefix_caching=false"
    if config.grpo.async_grpo.enabled:
        stale = "a lower policy.optimizer.kwargs.lr or grpo.async_grpo.enabled=false"
    trainer = "policy.fp8_cfg.enabled=false" if config.policy.fp8_cfg.enabled else "policy.precision=float32"
    wider = {"policy.generation.vllm_cfg.precision=float32": split.sampler_rounding, trainer: split.trainer_rounding}
    other = "transformers" if backend == "vllm" else "vllm"
    rounding = (
        f"rounding moves the sampler by {split.sampler_rounding:.2g} and the trainer by {split.trainer_rounding:.2g}"
    )
    parts = {
        "weights": (split.weights, "it sampled from older weights, or from a cache that they filled", stale),
        "dtype": (split.dtype, rounding, " and ".join(setting for setting, size in wider.items() if size)),
        "remainder": (split.remainder, "the two compute the model differently", f"policy.generation.backend={other}"),
    }
    cause = max(parts, key=lambda name: parts[name][0])
    lines = [f"  {name}: {size:.2g} ({meaning})" for name, (size, meaning, _) in parts.items()]
    return "\n".join([*lines, f"  The main cause is {cause}. Try {parts[cause][2]}"])
