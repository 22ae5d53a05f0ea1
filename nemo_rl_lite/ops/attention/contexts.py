"""The attention pattern of a pack: which tokens each token attends to.

A token's index is its place in the pack. Its position is its place in its sequence, which may span several segments.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_rl_lite.batch import Segment, to_device
from nemo_rl_lite.utils.compat.torch_ops import Seqlens

Rule = Callable[[Tensor, Tensor], Tensor]  # maps query positions and key positions to a mask of the visible keys
_SCRATCH_TOKENS = 128  # FlashAttention's backward allocates this many more for each sequence
_MIN_KEY_BUDGET = 4096  # tokens


class FlashCall(NamedTuple):
    """Consecutive segments for one call of FlashAttention, each as a sequence with all the keys that it attends to."""

    queries: slice
    key_indices: Tensor
    seqlens: Seqlens


class Contexts:
    """Describes a pack's attention mask: a segment attends to its ancestors, and causally to itself.

    A sliding `window` keeps only that many of the latest keys. A `rule` may hide more.
    """

    def __init__(
        self, segments: Sequence[Segment], device: torch.device, window: int | None = None, rule: Rule | None = None
    ) -> None:
        self.segments = segments
        self.device = device
        self.window = window
        self.rule = rule
        self.lengths = [segment.length for segment in segments]
        self.starts = [0, *accumulate(self.lengths)]  # the index of each segment's first token, then the pack's length
        self.positions: list[int] = []  # the position of each segment's first token
        for _, parent in segments:
            position = 0 if parent is None else self.positions[parent] + self.lengths[parent]
            self.positions.append(position)

    def key_spans(self, segment: int, start: int, stop: int) -> list[slice]:
        """Returns the indices of the keys that the segment's queries [start:stop] attend to, in order of position."""
        first_position = self.positions[segment] + start + 1 - self.window if self.window else 0
        end_position = self.positions[segment] + stop
        spans = []
        current: int | None = segment
        while current is not None and end_position > first_position:
            offset = self.starts[current] - self.positions[current]  # from a position to an index
            start_position = max(first_position, self.positions[current])
            spans.append(slice(offset + start_position, offset + end_position))
            end_position = self.positions[current]
            current = self.segments[current].parent
        return spans[::-1]

    def visible(self, segment: int, stop: int, queries: int, keys: int) -> Tensor:
        """Returns the (queries, keys) mask for the last queries and keys before the segment's token `stop`."""
        end_position = self.positions[segment] + stop
        key_positions = torch.arange(end_position - keys, end_position, device=self.device)[None]
        query_positions = key_positions[0, -queries:, None]
        mask = key_positions <= query_positions
        if self.window:
            mask &= key_positions > query_positions - self.window
        if self.rule:
            return mask & self.rule(query_positions, key_positions)
        return mask

    @functools.cached_property
    def table(self) -> Tensor:
        """The segments as kernels/cpu/attention.cpp reads them: (segments, 4)."""
        entries = []
        for i, segment in enumerate(self.segments):
            parent = -1 if segment.parent is None else segment.parent
            entries.append([self.starts[i], segment.length, parent, self.positions[i]])
        return torch.tensor(entries)

    @functools.cached_property
    def runs(self) -> list[FlashCall]:
        """The segments, split so that a call copies at most twice the pack's tokens, however many share a prompt."""
        budget = max(2 * self.starts[-1], _MIN_KEY_BUDGET)
        key_indices = [self._key_indices(segment) for segment in range(len(self.segments))]
        calls = []
        first_segment = 0
        used = 0
        for segment, indices in enumerate(key_indices):
            needed = len(indices) + _SCRATCH_TOKENS
            if used + needed > budget:
                calls.append(self._flash_call(first_segment, key_indices[first_segment:segment]))
                first_segment = segment
                used = 0
            used += needed
        calls.append(self._flash_call(first_segment, key_indices[first_segment:]))
        return calls

    def _key_indices(self, segment: int) -> Tensor:
        spans = self.key_spans(segment, 0, self.lengths[segment])
        return torch.cat([torch.arange(span.start, span.stop) for span in spans])

    def _flash_call(self, first_segment: int, key_indices: list[Tensor]) -> FlashCall:
        end_segment = first_segment + len(key_indices)
        seqlens_q = self.lengths[first_segment:end_segment]
        seqlens_k = [len(indices) for indices in key_indices]
        seqlens = Seqlens(self._cu_seqlens(seqlens_q), self._cu_seqlens(seqlens_k), max(seqlens_q), max(seqlens_k))
        queries = slice(self.starts[first_segment], self.starts[end_segment])
        return FlashCall(queries, to_device(torch.cat(key_indices), self.device), seqlens)

    def _cu_seqlens(self, seqlens: list[int]) -> Tensor:
        cu_seqlens = torch.tensor([0, *accumulate(seqlens)], dtype=torch.int32)
        return to_device(cu_seqlens, self.device)
