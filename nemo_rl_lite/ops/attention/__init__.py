"""Attention over a pack's segments, in memory that is linear in its tokens.

q is (queries, heads, head_dim). k and v are (tokens, kv_heads, head_dim), as in grouped-query attention.
`sinks`, if given, is (heads,).
`by_blocks` supports any mask on any device, and is what `on_cpu` and `flash.flash` are checked against.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_rl_lite.ops.attention.contexts import Contexts
from nemo_rl_lite.ops.attention.sinks import include_sinks, sinks_gradient
from nemo_rl_lite.ops.backends import cpu, heap, kernel_name

GRADIENT_PARTS = 4  # the CPU kernel's backward can use this many threads for each KV head
BLOCK_SCORES = {"cpu": 1 << 21, "cuda": 1 << 26}  # how many attention scores `by_blocks` holds at once


class _Block(NamedTuple):
    """Consecutive queries of one segment, and the keys that they attend to."""

    queries: slice
    keys: list[slice]
    mask: Tensor  # (queries, keys), true where the key is visible


def _blocks(contexts: Contexts, q: Tensor) -> Iterator[_Block]:
    heads = q.shape[1]
    for segment, length in enumerate(contexts.lengths):
        max_keys = contexts.positions[segment] + length
        block_size = max(1, BLOCK_SCORES[q.device.type] // (heads * max_keys))
        first = contexts.first_query(segment)
        offset = contexts.query_starts[segment] - first
        for start in range(first, length, block_size):
            stop = min(start + block_size, length)
            keys = contexts.key_spans(segment, start, stop)
            key_count = sum(span.stop - span.start for span in keys)
            mask = contexts.visible(segment, stop, stop - start, key_count)
            yield _Block(slice(offset + start, offset + stop), keys, mask)


def _group_queries(block: _Block, x: Tensor, kv_heads: int) -> Tensor:
    """Takes the block's queries from (tokens, heads, head_dim), as (kv_heads, group size * queries, head_dim)."""
    return x[block.queries].transpose(0, 1).reshape(kv_heads, -1, x.shape[2])


def _ungroup_queries(grouped: Tensor, heads: int) -> Tensor:
    """Reshapes (kv_heads, group size * queries, head_dim) to (queries, heads, head_dim)."""
    return grouped.reshape(heads, -1, grouped.shape[2]).transpose(0, 1)


def _gather_keys(block: _Block, x: Tensor) -> Tensor:
    """Copies the block's keys or values from (tokens, kv_heads, head_dim), as (kv_heads, keys, head_dim)."""
    return torch.cat([x[span] for span in block.keys]).transpose(0, 1)


def _scatter_add_keys(block: _Block, total: Tensor, gradient: Tensor) -> None:
    """Adds the gradient of `_gather_keys`' result to the gradient of the whole tensor."""
    lengths = [span.stop - span.start for span in block.keys]
    parts = gradient.transpose(0, 1).split(lengths)
    for span, part in zip(block.keys, parts, strict=True):
        total[span] += part


def _scores(queries: Tensor, keys: Tensor, scale: float, softcap: float | None) -> Tensor:
    scores = (queries @ keys.mT).float()
    if softcap is None:
        return scores.mul_(scale)
    return scores.mul_(scale / softcap).tanh_().mul_(softcap)


def _masked_softmax(scores: Tensor, mask: Tensor, sinks: Tensor | None) -> Tensor:
    masked = torch.where(mask, scores.view(-1, *mask.shape), -torch.inf)  # (heads, queries, keys)
    probabilities = masked.softmax(-1)
    if sinks is not None:
        probabilities *= torch.sigmoid(masked.logsumexp(-1, keepdim=True) - sinks[:, None, None])
    return probabilities.view_as(scores)


class ByBlocks(torch.autograd.Function):
    """Saves no scores: backward recomputes each block's.

    The gathered keys and values are left unnamed where they can be, so that each copy is freed after its matmul.
    """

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
        tokens, heads, _ = q.shape
        kv_heads = k.shape[1]
        output = v.new_empty(tokens, heads, v.shape[2])
        if not q.is_meta:
            for block in _blocks(contexts, q):
                scores = _scores(_group_queries(block, q, kv_heads), _gather_keys(block, k), scale, softcap)
                probabilities = _masked_softmax(scores, block.mask, sinks).to(v.dtype)
                output[block.queries] = _ungroup_queries(probabilities @ _gather_keys(block, v), heads)
        ctx.settings = (contexts, scale, softcap)
        ctx.save_for_backward(q, k, v, sinks, output)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (d_output,) = grads
        q, k, v, sinks, output = ctx.saved_tensors
        contexts, scale, softcap = ctx.settings
        heads = q.shape[1]
        kv_heads = k.shape[1]
        dq = torch.empty_like(q)
        dk = torch.zeros_like(k, dtype=torch.float32)
        dv = torch.zeros_like(v, dtype=torch.float32)
        d_sinks = None if sinks is None else torch.zeros_like(sinks, dtype=torch.float32)
        for block in _blocks(contexts, q):
            queries = _group_queries(block, q, kv_heads)
            y = _group_queries(block, output, kv_heads)
            dy = _group_queries(block, d_output, kv_heads)
            keys = _gather_keys(block, k)
            scores = _scores(queries, keys, scale, softcap)
            probabilities = _masked_softmax(scores, block.mask, sinks)

            # The softmax's backward: p * (dp - sum(p * dp)), where sum(p * dp) equals sum(dy * y).
            mean_dp = (dy.float() * y).sum(-1, keepdim=True)
            d_scores = (dy @ _gather_keys(block, v).mT).float()
            d_scores.sub_(mean_dp).mul_(probabilities).mul_(scale)
            if d_sinks is not None:  # a sink takes the probability that the keys leave, and its dp is 0
                left = 1 - probabilities.sum(-1, keepdim=True)
                d_sinks -= (left * mean_dp).view(heads, -1).sum(1)
            if softcap is not None:
                scores.div_(softcap).square_().neg_().add_(1)  # now tanh's derivative
                d_scores.mul_(scores)
            d_scores = d_scores.to(q.dtype)

            dq[block.queries] = _ungroup_queries(d_scores @ keys, heads)
            _scatter_add_keys(block, dk, d_scores.mT @ queries)
            _scatter_add_keys(block, dv, probabilities.to(v.dtype).mT @ dy)
        return dq, dk.to(k.dtype), dv.to(v.dtype), d_sinks, None, None, None


def by_blocks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    contexts: Contexts,
    scale: float,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Computes attention with PyTorch's matmuls, a block of queries at a time. Returns (tokens, heads, head_dim)."""
    return ByBlocks.apply(q, k, v, sinks, contexts, scale, softcap)


class _CpuAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        contexts: Contexts,
        scale: float,
        softcap: float,
    ) -> Tensor:
        queries, heads, head_dim = q.shape
        tokens, kv_heads, _ = k.shape
        window = contexts.window or tokens
        output = heap.empty(*q.shape, dtype=q.dtype)
        statistics = q.new_empty(queries, heads, 2, dtype=torch.float32)  # of the softmax, for backward
        ctx.settings = (contexts.table, len(contexts.table), heads, kv_heads, head_dim, window, scale, softcap)
        cpu.call(kernel_name("attention", q.dtype), *ctx.settings, q, k, v, output, statistics)
        if sinks is not None:
            largest, inverse_sum = statistics.unbind(2)
            logsumexp = include_sinks(output, largest - inverse_sum.log(), sinks)
            largest.copy_(logsumexp)  # backward takes exp(score - largest) * inverse_sum for a probability
            inverse_sum.fill_(1)
        ctx.save_for_backward(q, k, v, sinks, output, statistics)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (d_output,) = grads
        q, k, v, sinks, output, statistics = ctx.saved_tensors
        dq = heap.empty(*q.shape, dtype=q.dtype)
        dk_parts, dv_parts = heap.empty(2, GRADIENT_PARTS, *k.shape).zero_()
        cpu.call(
            kernel_name("attention_backward", q.dtype),
            *ctx.settings,
            q,
            k,
            v,
            output,
            statistics,
            d_output.contiguous(),
            dq,
            dk_parts,
            dv_parts,
            GRADIENT_PARTS,
            k.numel(),
        )
        # Unlike `sum`, this adds in a fixed order.
        dk = functools.reduce(Tensor.add_, dk_parts).to(k.dtype)
        dv = functools.reduce(Tensor.add_, dv_parts).to(v.dtype)
        d_sinks = None if sinks is None else sinks_gradient(d_output, output, statistics[..., 0], sinks)
        return dq, dk, dv, d_sinks, None, None, None


def on_cpu(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    contexts: Contexts,
    scale: float,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Computes attention with our CPU kernel. The tensors must pass `cpu.supports`, and `contexts` have no rule."""
    queries, heads, head_dim = q.shape
    kv_heads = k.shape[1]
    shapes_match = k.shape == v.shape == (contexts.starts[-1], kv_heads, head_dim) and heads % kv_heads == 0
    if not shapes_match or queries != contexts.query_starts[-1] or not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"its queries, keys and values do not fit the pack: {q.shape}, {k.shape}, {v.shape}")
    # `cpu.call` picks the C type from the Python type, so the scalars must be floats.
    scalars = (float(scale), float(softcap or 0))
    return _CpuAttention.apply(q.contiguous(), k.contiguous(), v.contiguous(), sinks, contexts, *scalars)
