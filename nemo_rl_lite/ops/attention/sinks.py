"""Attention sinks: each head has a learned score that joins its softmax, and has no value.

So a kernel needs no change. Its output shrinks by the sink's probability. Its backward stays right if it is given
that output, and a softmax denominator that includes the sink.
"""

import torch
from torch import Tensor


def include_sinks(output: Tensor, logsumexp: Tensor, sinks: Tensor) -> Tensor:
    """Shrinks attention's output in place, and returns the logsumexp with the sinks in it.

    output: (queries, heads, head_dim). logsumexp: fp32 (queries, heads). sinks: (heads,).
    """
    output.mul_(torch.sigmoid(logsumexp - sinks)[..., None])
    return torch.logaddexp(logsumexp, sinks.float())


def sinks_gradient(d_output: Tensor, output: Tensor, logsumexp: Tensor, sinks: Tensor) -> Tensor:
    """Returns the sinks' gradient, from the output and the logsumexp that include them."""
    probabilities = (sinks - logsumexp).exp()
    mean_dp = (d_output.float() * output).sum(-1)
    return -(probabilities * mean_dp).sum(0).to(sinks.dtype)
