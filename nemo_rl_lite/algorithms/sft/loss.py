"""Supervised fine-tuning: the mean negative logprob of all of a batch's scored tokens."""

from nemo_rl_lite.loss import LossInput, LossOutput


def sft_loss(batch: LossInput) -> LossOutput:
    logprobs = batch.scores.logprobs
    loss = -logprobs.sum() / batch.totals.tokens
    count = logprobs.new_full((), len(logprobs))
    return LossOutput(loss, sums={"cross_entropy": loss, "num_scored_tokens": count})
