"""Distillation's loss: the mean divergence from the teacher, over all of a batch's scored tokens."""

from nemo_rl_lite.algorithms.sampler_gap import sampler_gap
from nemo_rl_lite.loss import LossInput, LossOutput
from nemo_rl_lite.model.heads import TokenDivergences
from nemo_rl_lite.rollout.episodes import SAMPLER_LOGPROBS


def distillation_loss(batch: LossInput[TokenDivergences]) -> LossOutput:
    loss = batch.scores.divergences.sum() / batch.totals.tokens
    if SAMPLER_LOGPROBS not in batch.pack.values:
        return LossOutput(loss, token_sums={"cross_entropy": -batch.scores.logprobs.sum()})
    return sampler_gap(loss, batch)
