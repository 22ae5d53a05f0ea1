"""Batch-invariant attention on a GPU where FlashAttention cannot run: in fp32, or with a softcap."""

from ctypes import c_float, c_int, c_longlong
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_rl_lite.ops.attention import ByBlocks
from nemo_rl_lite.ops.attention.contexts import Contexts
from nemo_rl_lite.ops.backends import cuda, kernel_name
from nemo_rl_lite.ops.invariance import SOURCE

MAX_HEAD_DIM = 512  # as in that file
NO_WINDOW = 1 << 30


class KeyPages(NamedTuple):
    """Says where each sequence's queries and keys lie. All are contiguous int32."""

    query_starts: Tensor  # (sequences + 1,)
    lengths: Tensor  # (sequences,): its keys, of which the last are its queries' own
    pages: Tensor  # each sequence's page numbers
    page_starts: Tensor  # where each sequence's begin in `pages`


def supports(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Returns whether our kernel takes these tensors, whose last dimension is head_dim."""
    widths_fit = q.shape[-1] == k.shape[-1] == v.shape[-1] <= MAX_HEAD_DIM
    return widths_fit and q.dtype == k.dtype == v.dtype and cuda.supports(q, k, v)


def attend_pages(
    q: Tensor, k: Tensor, v: Tensor, where: KeyPages, window: int | None, scale: float, softcap: float | None
) -> Tensor:
    """Launches our kernel. q: contiguous (queries, heads, head_dim). k, v: (pages, page_size, kv_heads, head_dim)."""
    queries, heads, head_dim = q.shape
    _, page_size, kv_heads, _ = k.shape
    if not supports(q, k, v) or k.shape != v.shape or k.stride() != v.stride():
        raise ValueError(f"its queries, keys and values do not fit: {q.shape}, {k.shape}, {v.shape}")
    output = torch.empty_like(q)
    blocks = cuda.ceil_div(queries * heads, cuda.BLOCK // cuda.WARP)
    sizes = map(c_int, (len(where.lengths), page_size, heads, kv_heads, head_dim, window or NO_WINDOW))
    scalars = (c_float(scale), c_float(softcap or 0))
    strides = map(c_longlong, k.stride()[:3])
    cuda.launch(SOURCE, kernel_name("attention", q.dtype), blocks, q, k, v, output, *where, *sizes, *scalars, *strides)
    return output


class _Invariant(ByBlocks):
    """Takes our kernel forward, and PyTorch's matmuls backward. `sinks` must be None."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        contexts: Contexts,
        scale: float,
        softcap: float | None,
    ) -> Tensor:
        outputs = []
        for call in contexts.runs:
            query_starts, key_starts, _, _ = call.seqlens
            where = KeyPages(query_starts, key_starts.diff(), call.key_indices.int(), key_starts)  # a page is a token
            outputs.append(
                attend_pages(q[call.queries], k[:, None], v[:, None], where, contexts.window, scale, softcap)
            )
        output = torch.cat(outputs)
        ctx.settings = (contexts, scale, softcap)
        ctx.save_for_backward(q, k, v, sinks, output)
        return output


def invariant(q: Tensor, k: Tensor, v: Tensor, contexts: Contexts, scale: float, softcap: float | None) -> Tensor:
    """Computes attention over a pack with our CUDA kernel. `contexts` must have no rule."""
    return _Invariant.apply(q.contiguous(), k.contiguous(), v.contiguous(), None, contexts, scale, softcap)
