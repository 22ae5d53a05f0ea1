"""Which of a pack's rows each of its rows attends to."""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_rl_lite.batch import Segment, to_device

Rule = Callable[[Tensor, Tensor], Tensor]  # from the positions of queries and keys, to which keys are visible
_SCRATCH_ROWS = 128  # that FlashAttention's backward allocates for each sequence
_LEAST_RUN_ROWS = 4096


class Run(NamedTuple):
    """Consecutive segments as one call of FlashAttention takes them, each with its context's keys."""

    queries: slice
    key_rows: Tensor
    query_ends: Tensor
    key_ends: Tensor
    most_queries: int
    most_keys: int


class Contexts:
    """A segment attends to the segments that it continues, and causally to itself.

    A `window` keeps only that many of the latest keys. A `rule` may hide further ones.
    """

    def __init__(
        self, segments: Sequence[Segment], device: torch.device, window: int | None = None, rule: Rule | None = None
    ) -> None:
        self.segments, self.device, self.window, self.rule = segments, device, window, rule
        self.lengths = [segment.length for segment in segments]
        self.starts = [0, *accumulate(self.lengths)]
        self.positions: list[int] = []  # of each segment's first row
        for _, parent in segments:
            self.positions.append(0 if parent is None else self.positions[parent] + self.lengths[parent])

    def key_spans(self, segment: int, start: int, stop: int) -> list[slice]:
        """The rows, in order of position, that a segment's queries from `start` up to `stop` can see."""
        first = self.positions[segment] + start + 1 - self.window if self.window else 0
        last = self.positions[segment] + stop
        spans = []
        part: int | None = segment
        while part is not None and last > first:
            offset = self.starts[part] - self.positions[part]
            spans.append(slice(offset + max(first, self.positions[part]), offset + last))
            last = self.positions[part]
            part = self.segments[part].parent
        return spans[::-1]

    def visible(self, segment: int, stop: int, queries: int, keys: int) -> Tensor:
        """The mask of that many queries over that many keys, both of which end before the segment's row `stop`."""
        end = self.positions[segment] + stop
        key_positions = torch.arange(end - keys, end, device=self.device)[None]
        query_positions = key_positions[0, -queries:, None]
        visible = key_positions <= query_positions
        if self.window:
            visible &= key_positions > query_positions - self.window
        return visible & self.rule(query_positions, key_positions) if self.rule else visible

    @functools.cached_property
    def table(self) -> Tensor:
        """The segments as kernels/cpu/attention.cpp reads them."""
        rows = zip(self.starts, self.segments, self.positions, strict=False)
        return torch.tensor([[start, n, -1 if parent is None else parent, at] for start, (n, parent), at in rows])

    @functools.cached_property
    def runs(self) -> list[Run]:
        """The segments in runs whose keys take at most twice the pack's rows, however many share a prompt."""
        budget = max(2 * self.starts[-1], _LEAST_RUN_ROWS)
        spans = [self.key_spans(segment, 0, length) for segment, length in enumerate(self.lengths)]
        key_rows = [torch.cat([torch.arange(span.start, span.stop) for span in own]) for own in spans]
        runs, first, used = [], 0, 0
        for segment, rows in enumerate(key_rows):
            if used + len(rows) + _SCRATCH_ROWS > budget:
                runs.append(self._run(first, key_rows[first:segment]))
                first, used = segment, 0
            used += len(rows) + _SCRATCH_ROWS
        return [*runs, self._run(first, key_rows[first:])]

    def _run(self, first: int, key_rows: list[Tensor]) -> Run:
        stop = first + len(key_rows)
        query_counts = self.lengths[first:stop]
        key_counts = list(map(len, key_rows))
        query_ends, key_ends = (
            to_device(torch.tensor([0, *accumulate(counts)], dtype=torch.int32), self.device)
            for counts in (query_counts, key_counts)
        )
        queries = slice(self.starts[first], self.starts[stop])
        rows = to_device(torch.cat(key_rows), self.device)
        return Run(queries, rows, query_ends, key_ends, max(query_counts), max(key_counts))
