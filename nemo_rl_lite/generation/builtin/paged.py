"""Decodes with the trainer's forward pass, on pages that the requests of one prompt share."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nemo_rl_lite.batch import to_device
from nemo_rl_lite.generation.engine import Request
from nemo_rl_lite.model.decoder import Decoder
from nemo_rl_lite.model.transforms.paged_attention import LayerCache
from nemo_rl_lite.ops.attention.paged import PagedBatch, page_tokens

PREFILL_TOKENS = 4096  # in one forward pass, which bounds its activations


class PagedCacheBatch:
    """Holds the pages of the requests that are running. Its page table and lengths stay on the host."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._page_size = page_tokens(decoder.device.type == "cuda")

    def prefill(self, requests: Sequence[Request]) -> Tensor:
        """Runs each distinct prompt once. Returns the logits of each request's first token."""
        prompts = [tuple(request.prompt) for request in requests]
        first_slots = {prompt: prompts.index(prompt) for prompt in set(prompts)}
        leaders = [first_slots[prompt] for prompt in prompts]  # the slot that runs each request's prompt
        self._allocate(requests, leaders)
        hidden = self._run_prompts({slot: prompts[slot] for slot in sorted(set(leaders))})
        self._lengths = torch.tensor([len(prompt) for prompt in prompts])

        # The page in which a prompt ends goes on differently for each request, so each gets a copy.
        ending_pages = self._table.gather(1, self._lengths[:, None] // self._page_size)[:, 0]
        targets = to_device(ending_pages.long(), self._decoder.device)
        sources = to_device(ending_pages[leaders].long(), self._decoder.device)
        for pages in self._pages:
            pages[targets] = pages[sources]
        return self._decoder.logits(torch.stack([hidden[slot] for slot in leaders]))

    def _allocate(self, requests: Sequence[Request], leaders: list[int]) -> None:
        numbers = itertools.count()
        rows: list[list[int]] = []
        for slot, (request, leader) in enumerate(zip(requests, leaders, strict=True)):
            shared = [] if leader == slot else rows[leader][: len(request.prompt) // self._page_size]
            needed = math.ceil((len(request.prompt) + request.max_new_tokens) / self._page_size)
            rows.append([*shared, *itertools.islice(numbers, needed - len(shared))])
        self._table = pad_sequence([torch.tensor(row, dtype=torch.int32) for row in rows], batch_first=True)
        count = next(numbers)
        decoder = self._decoder
        shapes = [layer.cache_shape(count, self._page_size) for layer in decoder.layers]
        self._pages = [torch.empty(shape, dtype=decoder.lm.compute, device=decoder.device) for shape in shapes]

    def _run_prompts(self, prompts: dict[int, tuple[int, ...]]) -> dict[int, Tensor]:
        """Runs the prompts end to end, PREFILL_TOKENS at a time. Returns each one's last hidden state, by slot."""
        slots = torch.tensor([slot for slot, prompt in prompts.items() for _ in prompt])
        token_ids = torch.tensor([token for prompt in prompts.values() for token in prompt])
        positions = torch.cat([torch.arange(len(prompt)) for prompt in prompts.values()])
        last: dict[int, Tensor] = {}
        for chunk in torch.arange(len(slots)).split(PREFILL_TOKENS):
            hidden = self._forward(slots[chunk], token_ids[chunk], positions[chunk])
            last.update(zip(slots[chunk].unique_consecutive().tolist(), hidden, strict=True))
        return last

    def keep(self, slots: list[int]) -> None:
        """Keeps only these batch slots, in this order."""
        self._table = self._table[slots]
        self._lengths = self._lengths[slots]

    def decode(self, tokens: list[int]) -> Tensor:
        """Runs one more token in each slot, and returns the logits of the next."""
        hidden = self._forward(torch.arange(len(tokens)), torch.tensor(tokens), self._lengths)
        self._lengths = self._lengths + 1
        return self._decoder.logits(hidden)

    def _forward(self, slots: Tensor, token_ids: Tensor, positions: Tensor) -> Tensor:
        """Runs tokens that are sorted by slot and position. Returns the last hidden state of each of those slots."""
        device = self._decoder.device
        running, counts = slots.unique_consecutive(return_counts=True)
        query_starts = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
        last_tokens = query_starts[1:] - 1
        lengths = positions[last_tokens] + 1
        pages = self._table[slots, positions // self._page_size].long()
        batch = PagedBatch(
            query_starts=to_device(query_starts.int(), device),
            lengths=to_device(lengths.int(), device),
            page_table=to_device(self._table[running], device),
            slots=to_device(pages * self._page_size + positions % self._page_size, device),
            page_size=self._page_size,
            max_queries=int(counts.max()),
            max_length=int(lengths.max()),
        )
        caches = [LayerCache(layer, own, batch) for layer, own in zip(self._decoder.layers, self._pages, strict=True)]
        hidden = self._decoder(to_device(token_ids, device), to_device(positions, device), caches)
        return hidden[to_device(last_tokens, device)]
