"""The log-softmax of a chunk of logits at its targets, and its gradient."""

from ctypes import c_int

import torch
from torch import Tensor

from nemo_rl_lite.ops.backends import cpu, cuda, heap, kernel_name

SOURCE = "logprobs.cu"
DROPPED = -1e30  # a logit with no probability. Unlike -inf, all of a rank's may have it, and two may be subtracted


def target_logprobs(logits: Tensor, targets: Tensor) -> Tensor:
    """Computes the log-softmax at the targets, and may overwrite the logits.

    logits: (tokens, vocabulary). targets: (tokens, 1). Returns (tokens,).
    """
    tokens, vocabulary = logits.shape
    logprobs = logits.new_empty(tokens)
    if cuda.supports(logits):
        cuda.launch(SOURCE, "target_logprobs", tokens, logits, targets, logprobs, c_int(vocabulary))
        return logprobs
    if cpu.supports(logits):
        cpu.call("target_logprobs_float32", tokens, vocabulary, logits, targets, logprobs)
        return logprobs
    return logits.log_softmax(1).gather(1, targets)[:, 0]


def logit_gradient(logits: Tensor, targets: Tensor, logprobs: Tensor, d_logprobs: Tensor, dtype: torch.dtype) -> Tensor:
    """Computes d_logprobs * (onehot(target) - softmax(logits)), and may overwrite the logits.

    targets: (tokens, 1). logprobs, d_logprobs: (tokens,). Returns (tokens, vocabulary), in `dtype` or fp32.
    """
    tokens, vocabulary = logits.shape
    if cuda.supports(logits):
        d_logits = torch.empty_like(logits, dtype=dtype)
        kernel = kernel_name("logit_gradient", dtype)
        cuda.launch(SOURCE, kernel, tokens, logits, targets, logprobs, d_logprobs, d_logits, c_int(vocabulary))
        return d_logits
    if cpu.supports(logits):
        d_logits = logits if dtype == logits.dtype else heap.empty(tokens, vocabulary, dtype=dtype)
        cpu.call(kernel_name("logit_gradient", dtype), tokens, vocabulary, logits, targets, d_logprobs, d_logits)
        return d_logits
    d_logits = logits.softmax(1)
    d_logits.scatter_(1, targets, d_logits.gather(1, targets) - 1)
    return d_logits.mul_(-d_logprobs[:, None])


class Softmax:
    """All that a head computes along the vocabulary. Tensor parallelism has a subclass, for a part of it.

    logits: fp32 (tokens, vocabulary). targets, cutoffs: (tokens, 1).
    """

    ranks = 1  # that split the vocabulary

    def largest(self, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Returns each token's k largest logits, largest first, and their token ids."""
        return logits.topk(k)

    def candidates(self, logits: Tensor, k: int | None) -> Tensor:
        """Returns logits that include each token's k largest, or all of them."""
        return logits

    def log_normalizer(self, logits: Tensor) -> Tensor:
        return logits.logsumexp(1)

    def total(self, values: Tensor) -> Tensor:
        """Sums each token's values over the vocabulary."""
        return values.sum(1)

    def target_logits(self, logits: Tensor, targets: Tensor) -> Tensor:
        return logits.gather(1, targets)[:, 0]

    def filter(self, logits: Tensor, cutoffs: Tensor, targets: Tensor) -> Tensor:
        """Copies the logits, and drops those below the cutoff, except the target's."""
        is_dropped = logits < cutoffs
        is_dropped.scatter_(1, targets, False)
        return logits.masked_fill(is_dropped, -torch.inf)

    def logprobs(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        """Returns the targets' logprobs, and after them all else that `gradient` needs. It may overwrite the logits."""
        return (target_logprobs(logits, targets),)

    def gradient(
        self, logits: Tensor, targets: Tensor, saved: tuple[Tensor, ...], d_logprobs: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """Returns the logits' gradient, from what `logprobs` returned. It may overwrite the logits."""
        return logit_gradient(logits, targets, saved[0], d_logprobs, dtype)


WHOLE = Softmax()
