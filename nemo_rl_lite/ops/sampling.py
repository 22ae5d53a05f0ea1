"""The distribution that tokens are sampled from. The trainer and the transformers sampler share this definition."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    """Temperature first, then top-k, then top-p over what top-k left, as in vLLM."""

    temperature: float = 1.0  # 0 is greedy, and is only for generating
    top_p: float = 1.0
    top_k: int | None = None

    @property
    def filters(self) -> bool:
        return self.top_p < 1 or self.top_k is not None

    def cutoffs(self, logits: Tensor) -> Tensor:
        """For each row of tempered logits, the least one that is kept."""
        best = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1])).values
        if self.top_p == 1:
            return best[:, -1:]
        probabilities = best.softmax(1).double()
        kept = (probabilities.cumsum(1) - probabilities < self.top_p).sum(1, keepdim=True)
        return best.gather(1, kept - 1)


PLAIN = Sampling()
