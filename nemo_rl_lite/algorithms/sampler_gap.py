"""Measures, in a loss, how far the sampler's logprobs are from the trainer's."""

import math
from typing import Any

import torch
from torch import Tensor

from nemo_rl_lite.loss import LossInput, LossOutput
from nemo_rl_lite.rollout.episodes import SAMPLER_LOGPROBS

COUNTS = ("filtered_token_misses", "sampler_mismatched_tokens")  # the metrics that add up over minibatches
MAX_LOG_RATIO = 20.0  # its exponential, squared, still fits fp32


def k3(log_ratio: Tensor) -> Tensor:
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
        "js_divergence_error": (k3(p - middle) + k3(g - middle)) / 2,
        "sampling_importance_ratio": (p - g).exp(),
        "approx_entropy": -(p - g).exp() * p,
    }


def sampler_gap(loss: Tensor, batch: LossInput[Any], **means: Tensor) -> LossOutput:
    """Returns the loss with the gap's metrics, and with the means of further values that each token has."""
    sampled = batch.pack.values[SAMPLER_LOGPROBS]
    old = batch.first_logprobs
    return LossOutput(
        loss=loss,
        sums={"filtered_token_misses": batch.scores.missed.sum(), "sampler_mismatched_tokens": (sampled != old).sum()},
        maxima={"refit_logprob_max_abs_error": (sampled - old).abs().max()},
        token_sums={name: values.double().sum() for name, values in (means | _gaps(sampled, old)).items()},
    )
