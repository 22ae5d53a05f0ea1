"""The clipped policy-gradient loss of GRPO (Shao et al., 2024), with the options of Dr. GRPO, DAPO and GSPO."""

import math

import torch
from torch import Tensor

from nemo_rl_lite.algorithms.grpo.advantages import ADVANTAGES
from nemo_rl_lite.algorithms.grpo.config import LossConfig
from nemo_rl_lite.loss import LossInput, LossOutput
from nemo_rl_lite.rollout.episodes import SAMPLER_LOGPROBS

COUNTS = ("filtered_token_misses", "sampler_mismatched_tokens")  # the metrics that add up over minibatches
MAX_LOG_RATIO = 20.0  # its exponential, squared, still fits fp32


def _k3(log_ratio: Tensor) -> Tensor:
    """Computes Schulman's k3 estimator of a KL divergence."""
    log_ratio = log_ratio.clamp(max=MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def _gaps(sampled: Tensor, trained: Tensor) -> dict[str, Tensor]:
    """Measures each token's mismatch between sampler and trainer. In fp64, since k3 of a small gap is its square."""
    g = sampled.double()
    p = trained.double()
    middle = torch.logaddexp(g, p) - math.log(2)
    return {
        "token_mult_prob_error": (g - p).abs().exp(),
        "refit_logprob_mean_abs_error": (g - p).abs(),
        "gen_kl_error": (p - g).expm1() - (p - g),
        "policy_kl_error": (g - p).expm1() - (g - p),
        "js_divergence_error": (_k3(p - middle) + _k3(g - middle)) / 2,
        "sampling_importance_ratio": (p - g).exp(),
        "approx_entropy": -(p - g).exp() * p,
    }


def grpo_loss(config: LossConfig, batch: LossInput) -> LossOutput:
    pack = batch.pack
    totals = batch.totals
    advantages = pack.values[ADVANTAGES]
    sampled = pack.values[SAMPLER_LOGPROBS]
    old = batch.first_logprobs
    lengths = torch.cat([advantages.new_full((length,), length) for length in pack.scored_lengths])

    log_ratio = batch.scores.filtered - old
    if config.sequence_level_importance_ratios:
        sums = zip(pack.sum_by_sequence(log_ratio), pack.scored_lengths, strict=True)
        log_ratio = torch.cat([total.expand(length) for total, length in sums]) / lengths
    ratio = log_ratio.clamp(max=MAX_LOG_RATIO).exp()
    clipped = ratio.clamp(1 - config.ratio_clip_min, 1 + config.ratio_clip_max)
    is_clipped = advantages * clipped < advantages * ratio
    per_token = -advantages * torch.where(is_clipped, clipped, ratio)

    if config.use_importance_sampling_correction:
        weights = (old - sampled).clamp(max=MAX_LOG_RATIO).exp()
        per_token = per_token * weights.clamp(max=config.truncated_importance_sampling_ratio or math.inf)
    kl = torch.zeros_like(old)
    if batch.reference_logprobs is not None:  # unfiltered, since the reference's top-p set may lack the token
        kl = _k3(batch.reference_logprobs - batch.scores.logprobs)
    per_token = per_token + config.reference_policy_kl_penalty * kl

    if config.fixed_length_normalizer:
        loss = per_token.sum() / (totals.sequences * config.fixed_length_normalizer)
    elif config.token_level_loss:
        loss = per_token.sum() / totals.tokens
    else:
        loss = (per_token / lengths).sum() / totals.sequences

    means = {"kl_penalty": kl.double(), "clip_fraction": is_clipped.double(), **_gaps(sampled, old)}
    return LossOutput(
        loss=loss,
        sums={"filtered_token_misses": batch.scores.missed.sum(), "sampler_mismatched_tokens": (sampled != old).sum()},
        maxima={"refit_logprob_max_abs_error": (sampled - old).abs().max()},
        token_sums={name: values.sum() for name, values in means.items()},
    )
