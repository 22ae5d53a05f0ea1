"""Supervised fine-tuning: the mean negative logprob of all of a batch's scored tokens."""

from nemo_rl_lite.losses.base import LossInput, LossOutput


def sft_loss(batch: LossInput) -> LossOutput:
    logprobs = batch.scores.logprobs
    count = logprobs.new_full((), len(logprobs))
    return LossOutput(loss=-logprobs.sum() / batch.totals.tokens, sums={"num_scored_tokens": count}, maxima={})
