"""Feeds sequences to paged attention in pieces, as a scheduler might."""

import itertools
import random

import torch

from nemo_rl_lite.ops.attention.paged import PagedBatch, paged_attention


def attend_in_pieces(sequences, layer, page_size, scale, softcap=None, pieces=(1, 1, 1, 2, 7, 45)):
    """Returns each sequence's output. A sequence is (q, k, v). Pages are shuffled, and unwritten places hold NaN."""
    rng = random.Random(0)
    example = sequences[0][0]
    width = max(len(q) for q, _, _ in sequences) // page_size + 1
    pages = len(sequences) * width
    table = torch.tensor(rng.sample(range(pages), pages), dtype=torch.int32).view(-1, width)
    cache = example.new_full(layer.cache_shape(pages, page_size), torch.nan)
    done = [0] * len(sequences)
    outputs = [[] for _ in sequences]
    while running := [i for i, (q, _, _) in enumerate(sequences) if done[i] < len(q)]:
        spans = {i: range(done[i], min(done[i] + rng.choice(pieces), len(sequences[i][0]))) for i in running}
        counts = [len(span) for span in spans.values()]
        ends = [span.stop for span in spans.values()]
        slots = [table[i, p // page_size] * page_size + p % page_size for i, span in spans.items() for p in span]
        starts = torch.tensor([0, *itertools.accumulate(counts)]).int()
        tensors = starts, torch.tensor(ends).int(), table[running], torch.tensor(slots).long()
        batch = PagedBatch(*(tensor.to(example.device) for tensor in tensors), page_size, max(counts), max(ends))
        new = [torch.cat([sequences[i][n][span.start : span.stop] for i, span in spans.items()]) for n in range(3)]
        output = paged_attention(*new, cache, batch, layer, scale, softcap)
        for i, own, end in zip(running, output.split(counts), ends, strict=True):
            outputs[i].append(own)
            done[i] = end
    return [torch.cat(parts) for parts in outputs]
