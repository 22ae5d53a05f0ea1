"""The distribution that tokens are sampled from. The trainer and the transformers sampler share this definition."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    """Sampling parameters, applied as in vLLM: temperature, then top-k, then top-p over what top-k left."""

    temperature: float = 1.0  # 0 is greedy, and is only for generating
    top_p: float = 1.0
    top_k: int | None = None

    @property
    def filters(self) -> bool:
        """Whether top-k or top-p is on."""
        return self.top_p < 1 or self.top_k is not None

    def cutoffs(self, logits: Tensor) -> Tensor:
        """Returns each token's smallest logit that top-k and top-p keep.

        logits: (tokens, vocabulary), already divided by the temperature. Returns (tokens, 1).
        """
        vocabulary = logits.shape[1]
        k = min(self.top_k or vocabulary, vocabulary)
        top_logits = logits.topk(k).values
        if self.top_p == 1:
            return top_logits[:, -1:]
        probabilities = top_logits.softmax(1).double()
        # A logit is kept if the larger ones hold less than top_p. Left unnamed, that large sum is freed at once.
        is_kept = probabilities.cumsum(1) - probabilities < self.top_p
        kept_count = is_kept.sum(1, keepdim=True)
        return top_logits.gather(1, kept_count - 1)


PLAIN = Sampling()


def draw_tokens(logprobs: Tensor, uniforms: list[float]) -> Tensor:
    """Samples by inverse CDF, from one uniform number for each sequence.

    logprobs: (sequences, vocabulary). Returns (sequences, 1).
    """
    cdf = logprobs.exp().cumsum(1, dtype=torch.float64)
    thresholds = cdf.new_tensor(uniforms)[:, None] * cdf[:, -1:]  # rounding leaves the total not quite 1
    tokens = torch.searchsorted(cdf, thresholds, right=True)
    return tokens.clamp_(max=logprobs.shape[1] - 1)  # only NaN gets that far, and its logprob shows it
