"""Attention over a pack's segments, three ways. Tensors are (rows, heads, width), and keys may have fewer heads.

`by_segment` takes any mask, and is the oracle of the other two, which are causal and take a whole pack in one call.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl_lite.batch import Segment, to_device
from nemo_rl_lite.errors import summarize
from nemo_rl_lite.ops import heap, native

GRADIENT_PARTS = 4  # with the key heads, how many threads the CPU's backward pass can use


class Contexts:
    """Which rows each segment attends to: those of the segments that it continues, and then its own."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self.segments, self.device = segments, device
        self.lengths = [segment.length for segment in segments]
        self.starts = [0, *accumulate(self.lengths)]
        self.chains: list[list[int]] = []
        for own, segment in enumerate(segments):
            self.chains.append([own] if segment.parent is None else [*self.chains[segment.parent], own])
        self.key_counts = [sum(self.lengths[part] for part in chain) for chain in self.chains]

    def masks(self, is_visible: Callable[[Tensor, Tensor], Tensor]) -> list[Tensor]:
        """For each segment, by a rule over the positions of queries and keys."""
        positions = [torch.arange(count, device=self.device) for count in self.key_counts]
        return [is_visible(keys[-n:, None], keys[None]) for keys, n in zip(positions, self.lengths, strict=True)]

    @functools.cached_property
    def causal_masks(self) -> list[Tensor | None]:
        """None where SDPA's own top-left mask is right."""
        return [None if len(chain) == 1 else m for chain, m in zip(self.chains, self.masks(torch.ge), strict=True)]

    @functools.cached_property
    def table(self) -> Tensor:
        """As kernels/cpu/attention.cpp reads it."""
        rows = zip(self.starts, self.segments, self.key_counts, strict=False)
        return torch.tensor(
            [[start, n, -1 if parent is None else parent, keys - n] for start, (n, parent), keys in rows]
        )

    @functools.cached_property
    def varlen_indices(self) -> list[Tensor]:
        """Every segment's keys' rows end to end, and the offsets of its queries and of its keys."""
        rows = torch.cat([torch.arange(*self.starts[part : part + 2]) for chain in self.chains for part in chain])
        offsets = [torch.tensor(ends, dtype=torch.int32) for ends in (self.starts, [0, *accumulate(self.key_counts)])]
        return [to_device(indices, self.device) for indices in (rows, *offsets)]


def _ungrouped(q: Tensor, *others: Tensor) -> list[Tensor]:
    return [t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in others]


def by_segment(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    contexts: Contexts,
    scale: float,
    masks: Sequence[Tensor | None] | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Without `masks`, it is causal."""
    if softcap is not None or q.is_cuda:  # CUDA's masked kernel takes no grouped heads
        k, v = _ungrouped(q, k, v)
    queries, keys, values = (tensor.transpose(0, 1)[None].split(contexts.lengths, dim=2) for tensor in (q, k, v))
    outputs = []
    for query, chain, visible in zip(queries, contexts.chains, masks or contexts.causal_masks, strict=True):
        key, value = (torch.cat([parts[part] for part in chain], dim=2) for parts in (keys, values))
        if softcap is None:
            options = {"is_causal": visible is None, "enable_gqa": q.shape[1] != k.shape[1]}
            output = F.scaled_dot_product_attention(query, key, value, visible, scale=scale, **options)
        else:
            scores = torch.tanh(query @ key.mT * (scale / softcap)) * softcap
            if visible is None:
                visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
            output = scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32).to(v.dtype) @ value
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


class _CpuAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, table: Tensor, scale: float) -> Tensor:
        output, statistics = heap.empty(*q.shape), q.new_empty(*q.shape[:2], 2)
        ctx.layout = table, len(table), q.shape[1], k.shape[1], q.shape[2], scale
        native.call("attention", *ctx.layout, q, k, v, output, statistics)
        ctx.save_for_backward(q, k, v, output, statistics)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        q, k, *_ = saved = ctx.saved_tensors
        dq, (dk, dv) = heap.empty(*q.shape), heap.empty(2, GRADIENT_PARTS, *k.shape).zero_()
        native.call("attention_backward", *ctx.layout, *saved, grads[0].contiguous(), dq, dk, dv, len(dk), k.numel())
        return dq, functools.reduce(torch.add, dk), functools.reduce(torch.add, dv), None, None


def on_cpu(q: Tensor, k: Tensor, v: Tensor, contexts: Contexts, scale: float) -> Tensor:
    """For tensors that `native.serves`."""
    if (
        k.shape != v.shape
        or q.shape[1] % k.shape[1]
        or {q.shape[::2], k.shape[::2]} != {(contexts.starts[-1], k.shape[2])}
    ):
        raise ValueError(f"its queries, keys and values do not fit the pack: {q.shape}, {k.shape}, {v.shape}")
    return _CpuAttention.apply(q.contiguous(), k.contiguous(), v.contiguous(), contexts.table, float(scale))


def varlen(q: Tensor, k: Tensor, v: Tensor, contexts: Contexts, scale: float) -> Tensor:
    """FlashAttention, whose causal mask is bottom-right, with a copy of its context's keys for each segment."""
    from torch.nn.attention.varlen import varlen_attn

    rows, *offsets = contexts.varlen_indices
    # Unlike indexing, an embedding lookup adds up a repeated row's gradients in a fixed order.
    k, v = _ungrouped(q, *(F.embedding(rows, t.flatten(1)).unflatten(1, t.shape[1:]) for t in (k, v)))
    longest = max(contexts.lengths), max(contexts.key_counts)
    return varlen_attn(q.contiguous(), k, v, *offsets, *longest, scale=scale, window_size=(-1, 0))  # type: ignore


@functools.cache
def varlen_obstacle(device: torch.device, dtype: torch.dtype, width: int) -> str | None:
    """Why `varlen` cannot be used, if it fails or its result or gradients differ from the oracle's on a small pack."""
    if dtype == torch.float32:
        return "FlashAttention takes no float32"
    contexts = Contexts([Segment(9, None), Segment(140, 0), Segment(3, 1), Segment(21, 1), Segment(1, None)], device)
    noise = torch.randn(4, contexts.starts[-1], 2, width, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    results = []
    try:
        # The caller's hooks may discard what is saved.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            for attend in (varlen, by_segment):
                q, k, v = (tensor.clone().requires_grad_() for tensor in (noise[0], *noise[1:3, :, :1]))
                output = attend(q, k, v, contexts, 0.5 * width**-0.5)
                results.append([t.float() for t in (output, *torch.autograd.grad(output, (q, k, v), noise[3]))])
    except Exception as error:  # torch refuses a card, a width or an option with errors of many kinds
        return f"FlashAttention failed: {summarize(error)}"
    agrees = all((got - want).norm() < 0.03 * want.norm() for got, want in zip(*results, strict=True))
    return None if agrees else "FlashAttention disagrees with it"
