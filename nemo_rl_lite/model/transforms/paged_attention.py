"""Registers attention over a paged KV cache with transformers, for the exact sampler."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from nemo_rl_lite.ops.attention.paged import AttentionLayer, PagedBatch, paged_attention

IMPLEMENTATION = "nemo_rl_lite_pages"


class LayerCache(NamedTuple):
    """One layer's pages, and where the running sequences lie in them."""

    layer: AttentionLayer
    pages: Tensor
    batch: PagedBatch


# In order of use and not by module, since a model may run one attention module twice.
_remaining: ContextVar[Iterator[LayerCache] | None] = ContextVar("remaining")


@contextmanager
def attending_to(caches: Iterable[LayerCache] | None) -> Iterator[None]:
    """Sets the caches for one forward pass. With None, attention gives zeros, which serves to measure memory."""
    previous = _remaining.set(None if caches is None else iter(caches))
    try:
        yield
    finally:
        _remaining.reset(previous)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, head_dim) and returns (1, tokens, heads, head_dim)."""
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    head_dim = q.shape[2]
    value_dim = v.shape[2]
    caches = _remaining.get()
    if caches is None:
        return q.new_zeros(1, *q.shape[:2], value_dim), None
    if value_dim < head_dim:  # as in a pack
        v = F.pad(v, (0, head_dim - value_dim))
    layer, pages, batch = next(caches)
    scale = head_dim**-0.5 if scaling is None else scaling
    output = paged_attention(q, k, v, pages, batch, layer, scale, softcap)
    return output[None, :, :, :value_dim].contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, lambda *_, **__: None)  # each layer's window is in its cache
