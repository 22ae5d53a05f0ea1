"""Batches continuously, with the trainer's forward pass. Sequences that begin together share their prompt's pages."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from nemo_rl_lite.batch import to_device
from nemo_rl_lite.generation.builtin.sequence import CACHE_TOKENS, Sequence
from nemo_rl_lite.model.decoder import Decoder
from nemo_rl_lite.model.transforms.paged_attention import LayerCache
from nemo_rl_lite.ops.attention.paged import PagedBatch, page_tokens

STEP_TOKENS = 4096  # in one forward pass, which bounds its activations


@dataclass(eq=False)
class _Slot:
    """A running sequence's place in the cache."""

    sequence: Sequence
    pages: list[int]
    cached: int = 0  # tokens
    followers: list["_Slot"] = field(default_factory=list)  # they have its context, and wait for its prefill

    @property
    def uncached(self) -> int:
        return len(self.sequence.prompt) + len(self.sequence.tokens) - self.cached

    def next_tokens(self, count: int) -> list[int]:
        if self.uncached == 1 and self.sequence.tokens:
            return self.sequence.tokens[-1:]
        return self.sequence.context[self.cached : self.cached + count]


class PagedCacheBatch:
    """Implements `Batch`. A sequence is given all the pages that it may need, so none is ever preempted."""

    def __init__(self, decoder: Decoder, max_size: int, max_length: int) -> None:
        self._decoder = decoder
        self._max_size = max_size
        self._page_size = page_tokens(decoder.device.type == "cuda")
        count = math.ceil(max(CACHE_TOKENS, max_length) / self._page_size)
        shapes = [layer.cache_shape(count, self._page_size) for layer in decoder.layers]
        self._caches = [torch.empty(shape, dtype=decoder.lm.compute, device=decoder.device) for shape in shapes]
        self._free_pages = list(reversed(range(count)))  # reused first, since on a CPU the rest take no memory
        self._users: Counter[int] = Counter()  # of each page
        self._slots: list[_Slot] = []  # without followers
        self.running: list[Sequence] = []

    def step(self, waiting: deque[Sequence]) -> tuple[list[Sequence], Tensor]:
        self._drop_finished()
        self._admit(waiting)
        counts = {}
        room = STEP_TOKENS
        for slot in self._slots:
            if room:
                counts[slot] = min(slot.uncached, room)
                room -= counts[slot]
        hidden = self._forward(counts)

        due = []
        rows = []
        for slot, end in zip(counts, accumulate(counts.values()), strict=True):
            slot.cached += counts[slot]
            if not slot.uncached:
                started = [slot, *self._start_followers(slot)]
                due += [one.sequence for one in started]
                rows += [end - 1] * len(started)
        return due, self._decoder.logits(hidden[self._on_device(rows, torch.int64)])

    def _drop_finished(self) -> None:
        for slot in self._slots:
            if slot.sequence.is_finished:
                self._users.subtract(slot.pages)
                self._free_pages += [page for page in slot.pages if not self._users[page]]
        self._slots = [slot for slot in self._slots if not slot.sequence.is_finished]
        self.running = [sequence for sequence in self.running if not sequence.is_finished]

    def _admit(self, waiting: deque[Sequence]) -> None:
        leaders: dict[tuple[int, ...], _Slot] = {}
        while waiting and len(self.running) < self._max_size:
            context = tuple(waiting[0].context)
            leader = leaders.get(context)
            shared = leader.pages[: len(context) // self._page_size] if leader else []
            needed = math.ceil(waiting[0].max_length / self._page_size) - len(shared)
            if needed > len(self._free_pages):
                return
            slot = _Slot(waiting.popleft(), shared + [self._free_pages.pop() for _ in range(needed)])
            self._users.update(slot.pages)
            self.running.append(slot.sequence)
            if leader:
                leader.followers.append(slot)
            else:
                leaders[context] = slot
                self._slots.append(slot)

    def _start_followers(self, leader: _Slot) -> list[_Slot]:
        """Gives each follower a copy of the page in which the context ends, since they go on differently."""
        followers = leader.followers
        if not followers:
            return []
        leader.followers = []
        last = leader.cached // self._page_size
        targets = self._on_device([follower.pages[last] for follower in followers], torch.int64)
        for cache in self._caches:
            cache[targets] = cache[leader.pages[last]].clone()
        for follower in followers:
            follower.cached = leader.cached
        self._slots += followers
        return followers

    def _on_device(self, values: list[int] | list[list[int]], dtype: torch.dtype) -> Tensor:
        return to_device(torch.tensor(values, dtype=dtype), self._decoder.device)

    def _forward(self, counts: dict[_Slot, int]) -> Tensor:
        """Runs that many more tokens of each slot, end to end."""
        size = self._page_size
        token_ids = [token for slot, count in counts.items() for token in slot.next_tokens(count)]
        places = [(slot, slot.cached + index) for slot, count in counts.items() for index in range(count)]
        lengths = [slot.cached + count for slot, count in counts.items()]
        width = math.ceil(max(lengths) / size)
        batch = PagedBatch(
            query_starts=self._on_device([0, *accumulate(counts.values())], torch.int32),
            lengths=self._on_device(lengths, torch.int32),
            page_table=self._on_device([(slot.pages + [0] * width)[:width] for slot in counts], torch.int32),
            slots=self._on_device([slot.pages[at // size] * size + at % size for slot, at in places], torch.int64),
            page_size=size,
            max_queries=max(counts.values()),
            max_length=max(lengths),
        )
        layers = zip(self._decoder.layers, self._caches, strict=True)
        caches = [LayerCache(layer, cache, batch) for layer, cache in layers]
        positions = self._on_device([position for _, position in places], torch.int64)
        return self._decoder(self._on_device(token_ids, torch.int64), positions, caches)
