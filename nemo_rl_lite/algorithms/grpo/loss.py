"""The clipped policy-gradient loss of GRPO (Shao et al., 2024), with the options of later recipes."""

import math
from typing import Any

import torch
from torch import Tensor

from nemo_rl_lite.algorithms.grpo.advantages import ADVANTAGES
from nemo_rl_lite.algorithms.grpo.config import LossConfig
from nemo_rl_lite.algorithms.sampler_gap import MAX_LOG_RATIO, k3, sampler_gap
from nemo_rl_lite.batch import Pack
from nemo_rl_lite.loss import LossInput, LossOutput
from nemo_rl_lite.rollout.episodes import SAMPLER_LOGPROBS


def _lengths(pack: Pack) -> Tensor:
    """Returns the number of scored tokens in each token's sequence."""
    return torch.cat([pack.values[ADVANTAGES].new_full((length,), length) for length in pack.scored_lengths])


def _sequence_means(per_token: Tensor, pack: Pack) -> Tensor:
    """Gives each token its sequence's mean."""
    sums = zip(pack.sum_by_sequence(per_token), pack.scored_lengths, strict=True)
    return torch.cat([total.expand(length) for total, length in sums]) / _lengths(pack)


def clipped_terms(config: LossConfig, ratio: Tensor, advantages: Tensor) -> tuple[Tensor, Tensor]:
    """Returns PPO's loss for each token, and whether it is clipped, which leaves it no gradient."""
    clipped = ratio.clamp(1 - config.ratio_clip_min, 1 + config.ratio_clip_max)
    is_clipped = advantages * clipped < advantages * ratio
    return -advantages * torch.where(is_clipped, clipped, ratio), is_clipped


def cispo_terms(config: LossConfig, ratio: Tensor, advantages: Tensor, logprobs: Tensor) -> tuple[Tensor, Tensor]:
    """Returns CISPO's loss for each token, and whether its weight is capped. Every token keeps a gradient."""
    cap = 1 + config.ratio_clip_max
    return -ratio.detach().clamp(max=cap) * advantages * logprobs, ratio > cap


def is_masked(config: LossConfig, log_ratio: Tensor, pack: Pack) -> Tensor:
    """Tells for each token whether the trainer's probability over the sampler's is out of bounds."""
    if config.importance_ratio_mask == "sequence":
        log_ratio = _sequence_means(log_ratio, pack)
    ratio = log_ratio.exp()
    return (ratio < config.importance_ratio_min) | (ratio > config.importance_ratio_max)


def _average(config: LossConfig, per_token: Tensor, batch: LossInput[Any]) -> Tensor:
    totals = batch.totals
    if config.fixed_length_normalizer:
        return per_token.sum() / (totals.sequences * config.fixed_length_normalizer)
    if config.token_level_loss:
        return per_token.sum() / totals.tokens
    return (per_token / _lengths(batch.pack)).sum() / totals.sequences


def grpo_loss(config: LossConfig, batch: LossInput[Any]) -> LossOutput:
    pack = batch.pack
    scores = batch.scores
    old = batch.first_logprobs
    log_ratio = scores.filtered - old
    if config.sequence_level_importance_ratios:
        log_ratio = _sequence_means(log_ratio, pack)
    ratio = log_ratio.clamp(max=MAX_LOG_RATIO).exp()
    if config.use_cispo:
        per_token, is_clipped = cispo_terms(config, ratio, pack.values[ADVANTAGES], scores.filtered)
    else:
        per_token, is_clipped = clipped_terms(config, ratio, pack.values[ADVANTAGES])
    means = {"kl_penalty": torch.zeros_like(old), "clip_fraction": is_clipped}

    from_sampler = old - pack.values[SAMPLER_LOGPROBS]
    if config.use_importance_sampling_correction:
        weights = from_sampler.clamp(max=MAX_LOG_RATIO).exp()
        per_token = per_token * weights.clamp(max=config.truncated_importance_sampling_ratio or math.inf)
    if config.importance_ratio_mask:
        means["importance_masked_fraction"] = is_masked(config, from_sampler, pack)
        per_token = per_token.masked_fill(means["importance_masked_fraction"], 0)

    if batch.reference_logprobs is not None:  # unfiltered, since the reference's top-p set may lack the token
        means["kl_penalty"] = k3(batch.reference_logprobs - scores.logprobs)
    per_token = per_token + config.reference_policy_kl_penalty * means["kl_penalty"]
    if config.entropy_coef is not None:
        means["entropy"] = scores.entropy
        per_token = per_token - config.entropy_coef * scores.entropy
    return sampler_gap(_average(config, per_token, batch), batch, **means)
