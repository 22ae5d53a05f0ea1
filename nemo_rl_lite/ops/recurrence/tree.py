"""The order in which a recurrent layer goes through a pack: parents before children, in batches of one depth."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_rl_lite.batch import Segment, to_device

CHUNK = 64  # tokens that a scan takes at once, with matmuls; fla's size too
BATCH_TOKENS = 4096  # bounds the temporaries of a padded batch; a multiple of CHUNK
MAX_PADDING = 0.25  # as a share of a batch's real tokens


class Piece(NamedTuple):
    """A segment, or a part of a long one."""

    start: int  # its first token's index in the pack
    length: int
    parent: int | None  # the `start` of the piece that it continues
    depth: int


class Batch:
    """Pieces of one depth, for one call of a scan. They are padded to one length, or else lie end to end."""

    def __init__(self, pieces: Sequence[Piece], padded: bool, device: torch.device) -> None:
        self.pieces = pieces
        self.device = device
        self.sizes = [_padded(pieces[0].length) if padded else piece.length for piece in pieces]
        self.shape = (len(pieces), self.sizes[0]) if padded else (1, sum(self.sizes))

    @functools.cached_property
    def cu_seqlens(self) -> Tensor:
        return to_device(torch.tensor([0, *accumulate(self.sizes)]), self.device)

    @functools.cached_property
    def chunk_indices(self) -> Tensor:
        """(chunks, 2): each chunk's piece, and its number in that piece. fla would make the host wait to find them."""
        counts = [math.ceil(size / CHUNK) for size in self.sizes]
        pairs = [(piece, chunk) for piece, count in enumerate(counts) for chunk in range(count)]
        return to_device(torch.tensor(pairs), self.device)


class Schedule(NamedTuple):
    batches: list[Batch]
    slots: Tensor  # where each of the pack's tokens lies when the batches are flattened and joined
    parents: set[int | None]  # the `start` of each piece that another continues


class Windows(NamedTuple):
    """Lays out a pack for one plain convolution: before each segment come the last tokens of its ancestors."""

    sources: Tensor  # the index of the token in each slot; the pack's length where a sequence has no earlier token
    slots: Tensor  # where each of the pack's tokens lies


def _padded(length: int) -> int:
    return length if length < CHUNK else math.ceil(length / CHUNK) * CHUNK


def _of_like_length(pieces: list[Piece]) -> list[list[Piece]]:
    """Groups pieces so that little is padding. Each group begins with its longest."""
    groups: list[list[Piece]] = []
    size = 0  # of each piece in the last group, with its padding
    real = 0
    for piece in sorted(pieces, key=lambda piece: -piece.length):
        count = len(groups[-1]) + 1 if groups else 1
        real += _padded(piece.length)
        fits = count * max(size, CHUNK) <= BATCH_TOKENS  # a short piece has a whole state all the same
        if groups and fits and count * size - real <= MAX_PADDING * real + CHUNK:
            groups[-1].append(piece)
        else:
            groups.append([piece])
            size = real = _padded(piece.length)
    return groups


class Tree:
    """A pack's segments, with the indices that recurrent layers need. Those are made once, for all the layers."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self.segments = segments
        self.device = device
        self.starts = [0, *accumulate(segment.length for segment in segments)]
        self._windows: dict[int, Windows] = {}

    def windows(self, width: int) -> Windows:
        """Returns the layout for a convolution that reads `width` earlier tokens."""
        if width not in self._windows:
            tails: dict[int | None, Tensor] = {None: torch.full((width,), self.starts[-1])}
            sources = []
            slots = []
            for index, (length, parent) in enumerate(self.segments):
                own = torch.arange(self.starts[index], self.starts[index + 1])
                sources.append(torch.cat([tails[parent], own]))
                slots.append(own + width * (index + 1))
                tails[index] = sources[-1][length:]
            self._windows[width] = Windows(*(to_device(torch.cat(parts), self.device) for parts in (sources, slots)))
        return self._windows[width]

    @functools.cached_property
    def padded(self) -> Schedule:
        """The schedule for a scan that takes sequences of one length."""
        groups = [group for pieces in self._by_depth(BATCH_TOKENS) for group in _of_like_length(pieces)]
        return self._schedule([Batch(group, True, self.device) for group in groups])

    @functools.cached_property
    def varlen(self) -> Schedule:
        """The schedule for a scan that takes sequences end to end."""
        return self._schedule([Batch(pieces, False, self.device) for pieces in self._by_depth(self.starts[-1])])

    def _by_depth(self, max_length: int) -> list[list[Piece]]:
        levels = defaultdict(list)
        last_pieces: dict[int | None, Piece | None] = {None: None}
        for index, segment in enumerate(self.segments):
            piece = last_pieces[segment.parent]
            end = self.starts[index + 1]
            for start in range(self.starts[index], end, max_length):
                length = min(max_length, end - start)
                piece = Piece(start, length, piece.start, piece.depth + 1) if piece else Piece(start, length, None, 0)
                levels[piece.depth].append(piece)
            last_pieces[index] = piece
        return list(levels.values())

    def _schedule(self, batches: list[Batch]) -> Schedule:
        slots = torch.empty(self.starts[-1], dtype=torch.long)
        first = 0
        for batch in batches:
            for piece, size in zip(batch.pieces, batch.sizes, strict=True):
                slots[piece.start : piece.start + piece.length] = torch.arange(first, first + piece.length)
                first += size
        parents = {piece.parent for batch in batches for piece in batch.pieces}
        return Schedule(batches, to_device(slots, self.device), parents)
