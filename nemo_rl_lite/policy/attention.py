"""Attention over a pack: a continuation's queries meet its prompt's keys and its own.

transformers asks for one mask for each kind of layer and hands it to those layers. We answer with a `PackMask`, so
sliding windows and chunks follow the model's own rule, and a recomputed layer still knows its pack.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from nemo_rl_lite.batch import Segment
from nemo_rl_lite.ops.widened import needs_widening
from nemo_rl_lite.policy.mesh import exchange

IMPLEMENTATION = "shared_prompt"
_pack: ContextVar[tuple[tuple[Segment, ...], DeviceMesh | None]] = ContextVar("pack")


@contextmanager
def attending_within(segments: tuple[Segment, ...], context_mesh: DeviceMesh | None = None) -> Iterator[None]:
    """With a `context_mesh`, each of its ranks holds an equal run of the segments' rows."""
    token = _pack.set((segments, context_mesh))
    try:
        yield
    finally:
        _pack.reset(token)


class PackMask:
    """For each segment, which keys each query may see; None where that is plain top-left causal."""

    def __init__(self, mask_function: Callable[..., Tensor], device: torch.device, use_vmap: bool, **_: Any) -> None:
        if use_vmap:
            raise NotImplementedError("its attention mask has a rule of its own")
        self.segments, self.context_mesh = _pack.get()
        self.visible: list[Tensor | None] = []
        for length, prompt in self.segments:
            if prompt is None and mask_function is causal_mask_function:
                self.visible.append(None)
                continue
            keys = torch.arange(length + (0 if prompt is None else self.segments[prompt].length), device=device)
            first = keys.new_zeros(1, 1)  # as batch and head index
            self.visible.append(mask_function(first, first, keys[-length:, None], keys[None, :]))


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scale: float, softcap: float | None) -> Tensor:
    if softcap is None:
        grouped = q.shape[1] != k.shape[1]
        return F.scaled_dot_product_attention(
            q, k, v, visible, is_causal=visible is None, scale=scale, enable_gqa=grouped
        )
    scores = torch.tanh(q @ k.mT * (scale / softcap)) * softcap
    if visible is None:
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    return scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32).to(v.dtype) @ v


@torch.compiler.disable  # tracing would specialize on each pack's segments
def _pack_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,  # never applied: the policy and its reference must agree
    scaling: float | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, rows, width) and returns (1, rows, heads, width)."""
    if not isinstance(attention_mask, PackMask):
        raise NotImplementedError("it builds its own attention mask")
    for name, option in options.items():
        # Such as a bias or sparse indices, which may do nothing on the probe's few tokens and much on a real pack.
        if isinstance(option, Tensor) and name != "position_ids":
            raise NotImplementedError("it uses attention sinks" if name == "s_aux" else f"its attention takes {name}")

    dtype, scale = query.dtype, query.shape[-1] ** -0.5 if scaling is None else scaling
    if mesh := attention_mask.context_mesh:  # Ulysses: trade some rows of all heads for all rows of some heads
        key, value = (t.repeat_interleave(math.lcm(t.shape[1], mesh.size()) // t.shape[1], dim=1) for t in (key, value))
        query, key, value = (exchange(t, mesh, split=1, join=2) for t in (query, key, value))
    if needs_widening(query.device, dtype):
        query, key, value = query.float(), key.float(), value.float()
    if softcap is not None or query.is_cuda:  # CUDA's masked kernel takes no grouped heads
        key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], dim=1) for t in (key, value))

    lengths = [segment.length for segment in attention_mask.segments]
    queries, keys, values = (tensor.split(lengths, dim=2) for tensor in (query, key, value))
    outputs = []
    for own, (_, prompt) in enumerate(attention_mask.segments):
        k, v = (t[own] if prompt is None else torch.cat([t[prompt], t[own]], dim=2) for t in (keys, values))
        outputs.append(_attend(queries[own], k, v, attention_mask.visible[own], scale, softcap).transpose(1, 2))
    output = torch.cat(outputs, dim=1).to(dtype)
    return (exchange(output, mesh, split=1, join=2) if mesh else output), None


AttentionInterface.register(IMPLEMENTATION, _pack_attention)
AttentionMaskInterface.register(IMPLEMENTATION, PackMask)
