"""The distribution that tokens are sampled from. The trainer and our samplers share this definition."""

from dataclasses import dataclass

from torch import Tensor

_FIXED_POINT_ONE = 2.0**40  # int64 holds the sum of 8 million of these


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
        # In fixed point, whose sums have the same bits in any order: a GPU's order depends on the batch.
        weights = (top_logits - top_logits[:, :1]).exp_().mul_(_FIXED_POINT_ONE).long()
        sums = weights.cumsum(1)
        limits = (sums[:, -1:].double() * self.top_p).ceil().long()
        is_kept = sums.sub_(weights) < limits  # a logit is kept if the larger ones hold less than top_p
        kept_count = is_kept.sum(1, keepdim=True).clamp_(min=1)  # NaN keeps none
        return top_logits.gather(1, kept_count - 1)


PLAIN = Sampling()
