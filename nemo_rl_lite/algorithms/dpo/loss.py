"""Direct preference optimization (Rafailov et al., 2023) and its variants. A group is (chosen, rejected)."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl_lite.algorithms.dpo.config import DPOSection
from nemo_rl_lite.loss import LossInput, LossOutput, reference_gap

# Each variant maps the two sides' rewards to each pair's loss.


def _logistic(config: DPOSection, logits: Tensor) -> Tensor:
    """Computes the logistic loss. Label smoothing is the chance that a pair is the wrong way round."""
    return -(1 - config.label_smoothing) * F.logsigmoid(logits) - config.label_smoothing * F.logsigmoid(-logits)


def _sigmoid(config: DPOSection, chosen: Tensor, rejected: Tensor) -> Tensor:
    return _logistic(config, config.reference_policy_kl_penalty * (chosen - rejected))


def _hinge(config: DPOSection, chosen: Tensor, rejected: Tensor) -> Tensor:
    return F.relu(1 - config.reference_policy_kl_penalty * (chosen - rejected))


def _ipo(config: DPOSection, chosen: Tensor, rejected: Tensor) -> Tensor:
    return (chosen - rejected - 1 / (2 * config.reference_policy_kl_penalty)).square()


def _simpo(config: DPOSection, chosen: Tensor, rejected: Tensor) -> Tensor:
    return _logistic(config, config.reference_policy_kl_penalty * (chosen - rejected) - config.simpo_gamma)


def _orpo(config: DPOSection, chosen: Tensor, rejected: Tensor) -> Tensor:
    def log_odds(logprob: Tensor) -> Tensor:
        return logprob - logprob.clamp(max=-1e-7).expm1().neg().log()  # a certain reply's odds would be infinite

    return -config.reference_policy_kl_penalty * F.logsigmoid(log_odds(chosen) - log_odds(rejected))


VARIANTS: dict[str, Callable[[DPOSection, Tensor, Tensor], Tensor]] = {
    "sigmoid": _sigmoid,
    "hinge": _hinge,
    "ipo": _ipo,
    "simpo": _simpo,
    "orpo": _orpo,
}


def dpo_loss(config: DPOSection, batch: LossInput) -> LossOutput:
    def by_side(per_token: Tensor, average: bool) -> tuple[Tensor, ...]:
        totals = batch.pack.sum_by_sequence(per_token)
        if average:
            totals = totals / batch.pack.sum_by_sequence(torch.ones_like(per_token))
        return totals.view(-1, 2).unbind(1)

    def share_of_mean(per_pair: Tensor) -> Tensor:
        return per_pair.sum() / batch.totals.groups

    logprobs = batch.scores.logprobs
    reference = batch.reference_logprobs
    is_orpo = config.loss_type == "orpo"
    # Subtracting before summing keeps the digits that two sums of hundreds of logprobs would lose.
    rewards = logprobs if reference is None else logprobs - reference
    averages = config.preference_average_log_probs or config.loss_type in ("ipo", "simpo", "orpo")
    chosen, rejected = by_side(rewards, averages)
    preference_loss = share_of_mean(VARIANTS[config.loss_type](config, chosen, rejected))
    sft_loss = share_of_mean(-by_side(logprobs, config.sft_average_log_probs or is_orpo)[0])
    sft_weight = float(is_orpo) if config.sft_loss_weight is None else config.sft_loss_weight
    return LossOutput(
        loss=config.preference_loss_weight * preference_loss + sft_weight * sft_loss,
        sums={
            "preference_loss": preference_loss,
            "sft_loss": sft_loss,
            "accuracy": share_of_mean((chosen > rejected).double()),
            "rewards_chosen_mean": share_of_mean(chosen),
            "rewards_rejected_mean": share_of_mean(rejected),
        },
        maxima=reference_gap(batch),
    )
