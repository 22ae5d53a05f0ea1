"""Direct preference optimization (Rafailov et al., 2023). Each group's continuations are (chosen, rejected)."""

import torch.nn.functional as F
from torch import Tensor

from nemo_rl_lite.config.schema import DPOSection
from nemo_rl_lite.losses.base import LossInput, LossOutput


def dpo_loss(config: DPOSection, batch: LossInput) -> LossOutput:
    def by_side(per_token: Tensor, average: bool) -> tuple[Tensor, ...]:
        totals = batch.pack.sum_by_sequence(per_token)
        if average:
            totals = totals / totals.new_tensor(batch.pack.scored_lengths)
        return totals.view(-1, 2).unbind(1)

    def share_of_mean(per_pair: Tensor) -> Tensor:
        return per_pair.sum() / batch.totals.groups

    assert batch.reference_logprobs is not None
    # Subtracting before summing keeps the digits that two sums of hundreds of logprobs would lose.
    log_ratios = batch.scores.logprobs - batch.reference_logprobs
    chosen, rejected = by_side(log_ratios, config.preference_average_log_probs)
    preference_loss = share_of_mean(-F.logsigmoid(config.reference_policy_kl_penalty * (chosen - rejected)))
    sft_loss = share_of_mean(-by_side(batch.scores.logprobs, config.sft_average_log_probs)[0])
    return LossOutput(
        loss=config.preference_loss_weight * preference_loss + config.sft_loss_weight * sft_loss,
        sums={
            "preference_loss": preference_loss,
            "sft_loss": sft_loss,
            "accuracy": share_of_mean((chosen > rejected).double()),
            "rewards_chosen_mean": share_of_mean(chosen),
            "rewards_rejected_mean": share_of_mean(rejected),
        },
        maxima={"ref_logprob_max_abs_diff": log_ratios.abs().max()},
    )
