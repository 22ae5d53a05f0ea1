"""The loss of KTO (Ethayarajh et al., 2024). A group is one labelled completion."""

import torch
from torch import Tensor

from nemo_rl_lite.algorithms.kto.config import KTOSection
from nemo_rl_lite.algorithms.kto.data import LABEL
from nemo_rl_lite.loss import LossInput, LossOutput, reference_gap

KL = "kl"  # a key of `Group.values`: the batch's estimate of KL(policy, reference)


def _log_ratios(batch: LossInput) -> Tensor:
    assert batch.reference_logprobs is not None
    return batch.pack.sum_by_sequence(batch.scores.logprobs - batch.reference_logprobs)


def mean_log_ratio(batch: LossInput) -> LossOutput:
    """Averages the sequences' log-ratios. On mismatched completions, that estimates the KL."""
    return LossOutput(_log_ratios(batch).sum() / batch.totals.sequences)


def kto_loss(config: KTOSection, batch: LossInput) -> LossOutput:
    """Computes the loss. Its metrics are sums, which `KTO` divides by each label's count."""
    pack = batch.pack
    is_desirable = pack.by_sequence(LABEL) == 1
    log_ratios = _log_ratios(batch)
    gains = config.beta * (log_ratios - pack.by_sequence(KL))
    desirable = config.desirable_weight * torch.sigmoid(-gains)
    undesirable = config.undesirable_weight * torch.sigmoid(gains)
    losses = torch.where(is_desirable, desirable, undesirable)

    logprobs = pack.sum_by_sequence(batch.scores.logprobs)
    sums = {}
    for side, is_on_side in (("chosen", is_desirable), ("rejected", ~is_desirable)):
        sums[f"rewards/{side}"] = (config.beta * log_ratios * is_on_side).sum()
        sums[f"logps/{side}"] = (logprobs * is_on_side).sum()
    return LossOutput(losses.sum() / batch.totals.sequences, sums, reference_gap(batch))
