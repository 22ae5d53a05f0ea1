"""Attention over a pack's segments, in memory that is linear in its rows.

Tensors are (rows, heads, width), and keys may have fewer heads. `by_blocks` takes any mask on any device, and is the
oracle of `on_cpu` and of ops/flash.py.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_rl_lite.ops.attention.contexts import Contexts
from nemo_rl_lite.ops.backends import cpu, heap

GRADIENT_PARTS = 4  # with the key heads, how many threads the CPU's backward pass can use
BLOCK_SCORES = {"cpu": 1 << 21, "cuda": 1 << 26}  # that `by_blocks` holds at once


class _Block(NamedTuple):
    """Some of one segment's queries, and the keys that they can see."""

    queries: slice
    keys: list[slice]
    visible: Tensor


def _blocks(contexts: Contexts, q: Tensor) -> Iterator[_Block]:
    for segment, length in enumerate(contexts.lengths):
        longest = contexts.positions[segment] + length
        size = max(1, BLOCK_SCORES[q.device.type] // (q.shape[1] * longest))
        for start in range(0, length, size):
            stop, offset = min(start + size, length), contexts.starts[segment]
            keys = contexts.key_spans(segment, start, stop)
            visible = contexts.visible(segment, stop, stop - start, sum(span.stop - span.start for span in keys))
            yield _Block(slice(offset + start, offset + stop), keys, visible)


def _by_key_head(rows: Tensor, key_heads: int) -> Tensor:
    """From (rows, heads, width) to (key heads, heads in a group x rows, width)."""
    return rows.transpose(0, 1).reshape(key_heads, -1, rows.shape[2])


def _by_row(grouped: Tensor, heads: int) -> Tensor:
    return grouped.reshape(heads, -1, grouped.shape[2]).transpose(0, 1)


def _context(block: _Block, rows: Tensor) -> Tensor:
    return torch.cat([rows[span] for span in block.keys]).transpose(0, 1)


def _add_to_context(block: _Block, total: Tensor, gradient: Tensor) -> None:
    parts = gradient.transpose(0, 1).split([span.stop - span.start for span in block.keys])
    for span, part in zip(block.keys, parts, strict=True):
        total[span] += part


def _scores(queries: Tensor, keys: Tensor, scale: float, softcap: float | None) -> Tensor:
    scores = (queries @ keys.mT).float()
    return scores.mul_(scale) if softcap is None else scores.mul_(scale / softcap).tanh_().mul_(softcap)


def _softmax(scores: Tensor, visible: Tensor) -> Tensor:
    return torch.where(visible, scores.view(-1, *visible.shape), -torch.inf).softmax(-1).view_as(scores)


class _ByBlocks(torch.autograd.Function):
    """Keeps no scores: backward computes each block's again."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, contexts: Contexts, scale: float, cap: float | None
    ) -> Tensor:
        output = v.new_empty(*q.shape[:2], v.shape[2])
        for block in () if q.is_meta else _blocks(contexts, q):
            scores = _scores(_by_key_head(q[block.queries], k.shape[1]), _context(block, k), scale, cap)
            shares = _softmax(scores, block.visible).to(v.dtype)
            output[block.queries] = _by_row(shares @ _context(block, v), q.shape[1])
        ctx.settings = contexts, scale, cap
        ctx.save_for_backward(q, k, v, output)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output = ctx.saved_tensors
        contexts, scale, cap = ctx.settings
        dq = torch.empty_like(q)
        dk, dv = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in (k, v))
        for block in _blocks(contexts, q):
            queries, y, dy = (_by_key_head(rows[block.queries], k.shape[1]) for rows in (q, output, grads[0]))
            keys = _context(block, k)
            scores = _scores(queries, keys, scale, cap)
            shares = _softmax(scores, block.visible)
            mean = (dy.float() * y).sum(-1, keepdim=True)
            d_scores = (dy @ _context(block, v).mT).float().sub_(mean).mul_(shares).mul_(scale)
            if cap is not None:
                d_scores.mul_(scores.div_(cap).square_().neg_().add_(1))
            d_scores = d_scores.to(q.dtype)
            dq[block.queries] = _by_row(d_scores @ keys, q.shape[1])
            _add_to_context(block, dk, d_scores.mT @ queries)
            _add_to_context(block, dv, shares.to(v.dtype).mT @ dy)
        return dq, dk.to(k.dtype), dv.to(v.dtype), None, None, None


def by_blocks(
    q: Tensor, k: Tensor, v: Tensor, contexts: Contexts, scale: float, softcap: float | None = None
) -> Tensor:
    """PyTorch's products, on a block of queries at a time."""
    return _ByBlocks.apply(q, k, v, contexts, scale, softcap)


class _CpuAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, contexts: Contexts, scale: float, softcap: float) -> Tensor:
        output, statistics = heap.empty(*q.shape), q.new_empty(*q.shape[:2], 2)
        sizes = len(contexts.table), q.shape[1], k.shape[1], q.shape[2], contexts.window or len(q)
        ctx.layout = contexts.table, *sizes, scale, softcap
        cpu.call("attention", *ctx.layout, q, k, v, output, statistics)
        ctx.save_for_backward(q, k, v, output, statistics)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        q, k, *_ = saved = ctx.saved_tensors
        dq, (dk, dv) = heap.empty(*q.shape), heap.empty(2, GRADIENT_PARTS, *k.shape).zero_()
        cpu.call("attention_backward", *ctx.layout, *saved, grads[0].contiguous(), dq, dk, dv, len(dk), k.numel())
        return dq, functools.reduce(torch.add, dk), functools.reduce(torch.add, dv), None, None, None


def on_cpu(q: Tensor, k: Tensor, v: Tensor, contexts: Contexts, scale: float, softcap: float | None = None) -> Tensor:
    """For tensors that `cpu.serves`, and contexts with no rule."""
    if (
        k.shape != v.shape
        or q.shape[1] % k.shape[1]
        or {q.shape[::2], k.shape[::2]} != {(contexts.starts[-1], k.shape[2])}
    ):
        raise ValueError(f"its queries, keys and values do not fit the pack: {q.shape}, {k.shape}, {v.shape}")
    tensors = (tensor.contiguous() for tensor in (q, k, v))
    return _CpuAttention.apply(*tensors, contexts, float(scale), float(softcap or 0))
