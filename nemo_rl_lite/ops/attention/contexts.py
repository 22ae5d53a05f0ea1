"""The attention pattern of a pack: which tokens each token attends to.

A token's index is its place in the pack. Its position is its place in its sequence, which may span several segments.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate, compress
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_rl_lite.batch import Segment, to_device
from nemo_rl_lite.utils.compat.torch_ops import Seqlens

Rule = Callable[[Tensor, Tensor], Tensor]  # maps query positions and key positions to a mask of the visible keys
_SCRATCH_TOKENS = 128  # FlashAttention's backward allocates this many more for each sequence
_MIN_KEY_BUDGET = 4096  # tokens
FLASH_KEY_BLOCK = 256  # FlashAttention sums keys in blocks that divide this, counted from a sequence's first key


class FlashCall(NamedTuple):
    """Consecutive segments for one call of FlashAttention, each as a sequence with all the keys that it attends to."""

    queries: slice
    key_indices: Tensor
    seqlens: Seqlens


class Contexts:
    """Describes a pack's attention mask: a segment attends to its ancestors, and causally to itself.

    A sliding `window` keeps only that many of the latest keys. A `rule` may hide more.
    With `query_lengths`, only that many of each segment's last tokens have a query, and q holds only those.
    """

    def __init__(
        self,
        segments: Sequence[Segment],
        device: torch.device,
        window: int | None = None,
        rule: Rule | None = None,
        query_lengths: Sequence[int] | None = None,
    ) -> None:
        self.segments = segments
        self.device = device
        self.window = window
        self.rule = rule
        self.lengths = [segment.length for segment in segments]
        self.starts = [0, *accumulate(self.lengths)]  # the index of each segment's first token, then the pack's length
        self.query_lengths = list(query_lengths or self.lengths)
        self.query_starts = [0, *accumulate(self.query_lengths)]
        self.positions: list[int] = []  # the position of each segment's first token
        for _, parent in segments:
            position = 0 if parent is None else self.positions[parent] + self.lengths[parent]
            self.positions.append(position)

    def for_tokens(self, indices: Tensor) -> "Contexts":
        """Returns the same mask, with each segment's queries starting at the first of these tokens that it holds."""
        starts = torch.tensor(self.starts)
        ends = starts[1:]
        holders = torch.bucketize(indices, ends, right=True)
        firsts = ends.scatter_reduce(0, holders, indices, "amin")
        return Contexts(self.segments, self.device, self.window, self.rule, (ends - firsts).tolist())

    @functools.cached_property
    def query_indices(self) -> Tensor:
        """The index of each token that has a query."""
        pairs = zip(self.starts[1:], self.query_lengths, strict=True)
        return to_device(torch.cat([torch.arange(end - count, end) for end, count in pairs]), self.device)

    def first_query(self, segment: int) -> int:
        """Returns how many of the segment's tokens come before the first that has a query."""
        return self.lengths[segment] - self.query_lengths[segment]

    def key_spans(self, segment: int, start: int, stop: int, alignment: int = 1) -> list[slice]:
        """Returns the indices of the keys that the segment's queries [start:stop] attend to, in order of position.

        They begin at a position that is a multiple of `alignment`, which may lie before the window.
        """
        first_position = self.positions[segment] + start + 1 - self.window if self.window else 0
        first_position -= first_position % alignment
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
        """The segments as kernels/cpu/attention.h reads them: (segments, 6)."""
        entries = []
        for i, segment in enumerate(self.segments):
            parent = -1 if segment.parent is None else segment.parent
            queries = (self.query_starts[i], self.query_lengths[i])
            entries.append([self.starts[i], segment.length, parent, self.positions[i], *queries])
        return torch.tensor(entries)

    @functools.cached_property
    def runs(self) -> list[FlashCall]:
        """The segments, split so that a call copies at most twice the pack's tokens, however many share a prompt."""
        budget = max(2 * self.starts[-1], _MIN_KEY_BUDGET)
        calls = []
        key_indices: dict[int, Tensor] = {}  # of the next call, by segment
        used = 0
        for segment in compress(range(len(self.segments)), self.query_lengths):
            indices = self._key_indices(segment)
            needed = len(indices) + _SCRATCH_TOKENS
            if used + needed > budget:
                calls.append(self._flash_call(key_indices))
                key_indices = {}
                used = 0
            key_indices[segment] = indices
            used += needed
        calls.append(self._flash_call(key_indices))
        return calls

    def _key_indices(self, segment: int) -> Tensor:
        # Aligned, so that a query's sums do not depend on where its segment starts.
        spans = self.key_spans(segment, self.first_query(segment), self.lengths[segment], FLASH_KEY_BLOCK)
        return torch.cat([torch.arange(span.start, span.stop) for span in spans])

    def _flash_call(self, key_indices: dict[int, Tensor]) -> FlashCall:
        seqlens_q = [self.query_lengths[segment] for segment in key_indices]
        seqlens_k = [len(indices) for indices in key_indices.values()]
        seqlens = Seqlens(self._cu_seqlens(seqlens_q), self._cu_seqlens(seqlens_k), max(seqlens_q), max(seqlens_k))
        queries = slice(self.query_starts[min(key_indices)], self.query_starts[max(key_indices) + 1])
        return FlashCall(queries, to_device(torch.cat(list(key_indices.values())), self.device), seqlens)

    def _cu_seqlens(self, seqlens: list[int]) -> Tensor:
        cu_seqlens = torch.tensor([0, *accumulate(seqlens)], dtype=torch.int32)
        return to_device(cu_seqlens, self.device)
