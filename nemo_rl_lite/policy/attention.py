"""Our attention, as transformers calls it: a continuation's queries meet its prompt's keys and its own.

transformers asks for one mask for each kind of layer and hands it to those layers. We answer with a `PackMask`, so
sliding windows and chunks follow the model's own rule, and a recomputed layer still knows its pack.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from nemo_rl_lite.batch import Segment
from nemo_rl_lite.ops import attention, native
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
    """`visible` says for each segment which keys each query may see, and is None where that is plain causal."""

    def __init__(self, mask_function: Callable[..., Tensor], device: torch.device, use_vmap: bool, **_: Any) -> None:
        if use_vmap:
            raise NotImplementedError("its attention mask has a rule of its own")
        segments, self.context_mesh = _pack.get()
        self.contexts, self.visible = attention.Contexts(segments, device), None
        if mask_function is not causal_mask_function:
            first = torch.zeros(1, 1, dtype=torch.long, device=device)  # as batch and head index
            self.visible = self.contexts.masks(functools.partial(mask_function, first, first))


def _choose_kernel(q: Tensor, v: Tensor, mask: PackMask, softcap: float | None) -> tuple[Callable[..., Tensor], str]:
    if mask.visible or softcap is not None or q.shape[2] != v.shape[2]:
        obstacle: str | None = "they have a window, a softcap or values of another width"
    elif native.serves(q, v):
        return attention.on_cpu, "our CPU kernel"
    elif not q.is_cuda:
        obstacle = "our CPU kernels are not in use"
    elif not (obstacle := attention.varlen_obstacle(q.device, q.dtype, q.shape[2])):
        return attention.varlen, "FlashAttention, a pack at a time"
    by_segment = functools.partial(attention.by_segment, masks=mask.visible, softcap=softcap)
    return by_segment, f"PyTorch's, a segment at a time, since {obstacle}"


def describe_attention(model: nn.Module) -> str:
    """What the last forward pass ran."""
    kernels = Counter(module.attention_kernel for module in model.modules() if hasattr(module, "attention_kernel"))
    return "; ".join(f"{count} layer(s) on {kernel}" for kernel, count in kernels.items()) or "the model's own"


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

    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    if mesh := attention_mask.context_mesh:  # Ulysses: trade some rows of all heads for all rows of some heads
        k, v = (t.repeat_interleave(math.lcm(t.shape[1], mesh.size()) // t.shape[1], dim=1) for t in (k, v))
        q, k, v = (exchange(t, mesh, split=1, join=0) for t in (q, k, v))
    if q.is_cpu:
        q, k, v = q.float(), k.float(), v.float()
    attend, vars(module)["attention_kernel"] = _choose_kernel(q, v, attention_mask, softcap)
    output = attend(q, k, v, attention_mask.contexts, q.shape[2] ** -0.5 if scaling is None else scaling).to(
        query.dtype
    )
    return (exchange(output, mesh, split=0, join=1) if mesh else output)[None], None


AttentionInterface.register(IMPLEMENTATION, _pack_attention)
AttentionMaskInterface.register(IMPLEMENTATION, PackMask)
