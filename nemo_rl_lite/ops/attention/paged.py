"""Attention over a paged KV cache, for sampling. It gives each token the bits that it would get in a pack.

A layer's cache is contiguous (pages, kv_heads, page_size, 2 * head_dim), as in vLLM: a key, and then its value.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl_lite.ops.attention.contexts import FLASH_KEY_BLOCK
from nemo_rl_lite.ops.attention.invariant import NO_WINDOW, KeyPages, attend_pages
from nemo_rl_lite.ops.backends import cpu, heap, kernel_name
from nemo_rl_lite.utils.compat.torch_ops import Seqlens, flash_attention_forward, flash_attention_paged, has_paged_flash

KERNELS = ("our CPU kernel", "FlashAttention", "our batch-invariant kernel")  # those that have a paged form
CPU_PAGE_TOKENS = 32
GPU_PAGE_TOKENS = FLASH_KEY_BLOCK  # FlashAttention takes no smaller pages


def page_tokens(on_gpu: bool) -> int:
    return GPU_PAGE_TOKENS if on_gpu else CPU_PAGE_TOKENS


class AttentionLayer(NamedTuple):
    """Describes one layer's attention, as the trainer runs it."""

    kv_heads: int
    head_dim: int
    window: int | None
    kernel: str

    def cache_shape(self, pages: int, page_size: int) -> tuple[int, ...]:
        return pages, self.kv_heads, page_size, 2 * self.head_dim


@dataclass(frozen=True)
class PagedBatch:
    """Describes the sequences of one forward pass, whose new tokens lie end to end."""

    query_starts: Tensor  # int32 (sequences + 1,)
    lengths: Tensor  # int32 (sequences,), with the new tokens
    page_table: Tensor  # int32 (sequences, pages)
    slots: Tensor  # int64 (tokens,): each new token's page * page_size + its place in that page
    page_size: int
    max_queries: int
    max_length: int

    @functools.cached_property
    def places(self) -> tuple[Tensor, Tensor]:
        """Each new token's page, and its place in that page."""
        return self.slots // self.page_size, self.slots % self.page_size

    @functools.cached_property
    def key_pages(self) -> KeyPages:
        sequences, width = self.page_table.shape
        page_starts = torch.arange(sequences, dtype=torch.int32, device=self.slots.device) * width
        return KeyPages(self.query_starts, self.lengths, self.page_table.contiguous(), page_starts)

    @functools.cached_property
    def seqlens(self) -> Seqlens:
        key_starts = F.pad(self.lengths.cumsum(0, dtype=torch.int32), (1, 0))
        return Seqlens(self.query_starts, key_starts, self.max_queries, self.max_length)

    @functools.cached_property
    def all_places(self) -> tuple[Tensor, Tensor]:
        """The page and the place of every token of every sequence, end to end. It makes the host wait."""
        positions = torch.arange(self.max_length, device=self.slots.device)
        sequences, positions = (positions < self.lengths[:, None]).nonzero(as_tuple=True)
        return self.page_table[sequences, positions // self.page_size], positions % self.page_size


def _on_cpu(q: Tensor, cache: Tensor, batch: PagedBatch, window: int | None, scale: float, softcap: float) -> Tensor:
    _, heads, head_dim = q.shape
    output = heap.empty(*q.shape, dtype=q.dtype)
    table = (batch.page_table, batch.page_table.stride(0), batch.page_size)
    settings = (heads, cache.shape[1], head_dim, window or NO_WINDOW, float(scale), float(softcap))
    kernel = kernel_name("paged_attention", q.dtype)
    cpu.call(kernel, len(batch.lengths), batch.query_starts, batch.lengths, *table, *settings, q, cache, output)
    return output


def _flash(q: Tensor, k: Tensor, v: Tensor, batch: PagedBatch, window: int | None, scale: float) -> Tensor:
    if has_paged_flash():
        return flash_attention_paged(q, k, v, batch.seqlens, batch.lengths, batch.page_table, scale, window)
    output, _ = flash_attention_forward(q, k[batch.all_places], v[batch.all_places], batch.seqlens, scale, window)
    return output


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Tensor,
    batch: PagedBatch,
    layer: AttentionLayer,
    scale: float,
    softcap: float | None = None,
) -> Tensor:
    """Stores the new tokens' keys and values in the cache, and attends to its pages in place.

    q: (tokens, heads, head_dim). k, v: (tokens, kv_heads, head_dim). Returns q's shape.
    """
    shapes_match = cache.shape == layer.cache_shape(len(cache), batch.page_size) and q.shape[2] == layer.head_dim
    if not shapes_match or len(q) != len(batch.slots) or q.dtype != cache.dtype or not cache.is_contiguous():
        raise ValueError(f"its queries do not fit the KV cache: {q.dtype} {q.shape}, {cache.dtype} {cache.shape}")
    by_token = cache.transpose(1, 2)
    by_token[batch.places] = torch.cat([k, v], dim=2)
    q = q.contiguous()
    if layer.kernel == "our CPU kernel":
        return _on_cpu(q, cache, batch, layer.window, scale, softcap or 0)
    keys, values = by_token.chunk(2, dim=3)
    if layer.kernel == "FlashAttention":
        return _flash(q, keys, values, batch, layer.window, scale)
    return attend_pages(q, keys, values, batch.key_pages, layer.window, scale, softcap)
