"""The auxiliary loss that balances the experts' load. It is taken over each sequence, so packing changes nothing."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from nemo_rl_lite.batch import Pack, to_device
from nemo_rl_lite.parallel.collectives import all_reduce_sum


def _membership(pack: Pack, lengths: np.ndarray) -> np.ndarray:
    """Returns (sequences, segments + 1): whether a sequence has a segment. The last column is for padding."""
    last_tokens = pack.predictors.numpy()[np.cumsum(pack.scored_lengths) - 1]
    last_segments = np.searchsorted(lengths.cumsum(), last_tokens, side="right")
    membership = np.zeros((len(last_segments), len(lengths) + 1), np.float32)
    for sequence, segment in enumerate(last_segments.tolist()):
        while segment is not None:
            membership[sequence, segment] = 1
            segment = pack.segments[segment].parent
    return membership


class Balance:
    """The loss of one pack, of which this rank holds `tokens`. Those past the pack's end are padding."""

    def __init__(self, pack: Pack, tokens: range, context_mesh: DeviceMesh | None) -> None:
        lengths = np.array([segment.length for segment in pack.segments])
        membership = _membership(pack, lengths)
        means = membership / (membership[:, :-1] @ lengths)[:, None]
        segments = np.searchsorted(lengths.cumsum(), np.array(tokens), side="right")
        device = pack.input_ids.device
        self._means = to_device(torch.from_numpy(means).float(), device)  # turns segments' sums into sequences' means
        self._segments = to_device(torch.from_numpy(segments), device)
        self._context_mesh = context_mesh

    def loss(self, probabilities: Tensor, chosen: Tensor) -> Tensor:
        """Returns this rank's share of one layer's loss, summed over the sequences.

        A sequence's is `experts * sum(f * p)`, where f is the share of its tokens that an expert gets, and p the
        expert's mean probability. probabilities: (tokens, experts). chosen: (tokens, k).
        """
        experts = probabilities.shape[1]
        is_chosen = torch.zeros_like(probabilities).scatter_(1, chosen, 1.0)
        counts = is_chosen.new_zeros(self._means.shape[1], experts).index_add_(0, self._segments, is_chosen)
        if self._context_mesh is not None:
            counts = all_reduce_sum(counts, self._context_mesh)
        shares = self._means @ counts
        by_segment = self._means.T @ shares  # a shared prompt counts for each of its sequences
        return experts * (by_segment[self._segments] * probabilities).sum()


class _WithLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        return grads[0], grads[0].new_ones((), dtype=torch.float32)


def with_loss(x: Tensor, loss: Tensor) -> Tensor:
    """Returns x, whose backward pass also differentiates `loss`. FSDP has the layer's weights gathered just then."""
    return _WithLoss.apply(x, loss)
