"""Registers packed attention with transformers: a continuation attends to its prompt and to itself.

transformers asks for one mask for each kind of layer and hands it to those layers. We answer with a `PackMask`, so
sliding windows and chunks follow the model's own rule, and a recomputed layer still knows its pack.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from nemo_rl_lite.batch import Segment
from nemo_rl_lite.model.transforms.recurrent import pack_recurrent_layers
from nemo_rl_lite.model.transforms.running import (
    RunningPack,
    all_tokens,
    own_part,
    own_tokens,
    record,
    recorded_layers,
    repeat_heads,
    running_pack,
)
from nemo_rl_lite.ops import attention
from nemo_rl_lite.ops.attention import flash, invariant
from nemo_rl_lite.ops.attention.contexts import Contexts
from nemo_rl_lite.ops.attention.paged import AttentionLayer
from nemo_rl_lite.ops.backends import cpu
from nemo_rl_lite.ops.invariance import is_batch_invariant
from nemo_rl_lite.utils.compat.transformers import is_sliding_window_mask

IMPLEMENTATION = "shared_prompt"
UNCHECKED = "FlashAttention has not been checked"
LAST_LAYER = "is_in_last_layer"  # an attribute of the attention modules whose output only the head reads


@contextmanager
def recording_attention() -> Iterator[list[AttentionLayer]]:
    """Yields a list, to which each call of attention or of a recurrent layer adds its description."""
    previous = recorded_layers.set([])
    try:
        yield recorded_layers.get()
    finally:
        recorded_layers.reset(previous)


@contextmanager
def attending_within(
    segments: tuple[Segment, ...],
    context_mesh: DeviceMesh | None = None,
    flash_obstacle: str | None = UNCHECKED,
    read_tokens: Tensor | None = None,
) -> Iterator[None]:
    """Sets the pack that the layers see. With a `context_mesh`, each rank holds an equal chunk of its tokens.

    `read_tokens`, on the host, are the only indices at which the last layer must be right.
    """
    previous = running_pack.set(RunningPack(segments, context_mesh, flash_obstacle, read_tokens))
    try:
        yield
    finally:
        running_pack.reset(previous)


class PackMask:
    """A pack's attention mask. The kernels take causal and sliding-window masks; any other is kept as a function."""

    def __init__(
        self,
        mask_function: Callable[..., Tensor],
        device: torch.device,
        use_vmap: bool,
        local_size: int | None = None,
        **_: Any,
    ) -> None:
        if use_vmap:
            raise NotImplementedError("its attention mask has a custom rule")
        segments, self.context_mesh, self.flash_obstacle, self.read_tokens = running_pack.get()
        self.batch_invariant = is_batch_invariant()
        if mask_function is causal_mask_function:
            self.contexts = Contexts(segments, device)
        elif local_size and is_sliding_window_mask(mask_function, local_size):
            self.contexts = Contexts(segments, device, window=local_size)
        else:
            zero = torch.zeros(1, 1, dtype=torch.long, device=device)  # as the batch index and the head index
            self.contexts = Contexts(segments, device, rule=functools.partial(mask_function, zero, zero))

    @functools.cached_property
    def last_layer_contexts(self) -> Contexts:
        return self.contexts if self.read_tokens is None else self.contexts.for_tokens(self.read_tokens)


def _obstacle(q: Tensor, v: Tensor, mask: PackMask, softcap: float | None) -> str | None:
    """Returns why this layer cannot use the device's fused kernel, or None if it can."""
    head_dim = q.shape[2]
    if mask.contexts.rule:
        return "their mask is neither causal nor a sliding window"
    if v.shape[2] != head_dim:
        return "their values are wider than their keys"
    if not q.is_cuda:
        return None if cpu.supports(q, v) else "our CPU kernels are not in use"
    if q.dtype == torch.float32:
        return "FlashAttention takes no float32"
    if softcap is not None:
        return "torch's FlashAttention takes no softcap"
    if not flash.takes_width(head_dim):
        return f"FlashAttention takes no head dimension of {head_dim}"
    return mask.flash_obstacle


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: PackMask,
    contexts: Contexts,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> tuple[Tensor, str]:
    """Runs the fastest kernel that supports the layer. Returns its output and its description."""
    obstacle = _obstacle(q, v, mask, softcap)
    has_one_dtype = q.dtype == k.dtype == v.dtype
    if q.is_cpu and (obstacle or not has_one_dtype):  # torch's bf16 matmuls can be very slow there
        q, k, v = (x.float() for x in (q, k, v))
    if obstacle and mask.batch_invariant and invariant.supports(q, k, v) and not contexts.rule and sinks is None:
        return invariant.invariant(q, k, v, contexts, scale, softcap), "our batch-invariant kernel"
    if obstacle:
        kernel = f"PyTorch's matmuls, a block at a time, since {obstacle}"
        return attention.by_blocks(q, k, v, contexts, scale, softcap, sinks), kernel
    if q.is_cuda:
        return flash.flash(q, k, v, contexts, scale, sinks), "FlashAttention"
    kernel = "our CPU kernel" if has_one_dtype else "our CPU kernel in float32, since their inputs differ in dtype"
    return attention.on_cpu(q, k, v, contexts, scale, softcap, sinks), kernel


def set_attention(model: Any, implementation: str) -> None:
    """Makes the model use this implementation of attention. With ours, its recurrent layers follow packs too."""
    model.set_attn_implementation(implementation)
    if implementation == IMPLEMENTATION:
        pack_recurrent_layers(model)


def describe_attention(model: nn.Module) -> str:
    """Says which kernels the attention and the recurrent layers ran in the last forward pass."""
    kernels = Counter(module.attention_kernel for module in model.modules() if hasattr(module, "attention_kernel"))
    if not kernels:
        return "the model's own"
    return "; ".join(f"{count} layer(s) on {kernel}" for kernel, count in kernels.items())


def _refuse_extra_tensors(options: dict[str, Any]) -> None:
    """Refuses a bias, sparse indices and the like, which may do nothing on the probe's few tokens and much later."""
    for name, option in options.items():
        if isinstance(option, Tensor) and name != "position_ids":
            raise NotImplementedError(f"its attention takes {name}")


def _own_sinks(sinks: Tensor, heads: int, context_mesh: DeviceMesh | None) -> Tensor:
    """Returns the sinks of this rank's heads. Tensor parallelism may have split the heads and left the sinks whole."""
    parts = sinks.split(heads)
    tensor_rank = dist.get_rank() % len(parts) if len(parts) > 1 else 0  # that axis of the mesh varies fastest
    return own_part(parts[tensor_rank], context_mesh)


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
    s_aux: Tensor | None = None,  # the sinks
    **options: Any,
) -> tuple[Tensor, None]:
    """Computes attention over a pack. Takes (1, heads, tokens, head_dim) and returns (1, tokens, heads, head_dim)."""
    if not isinstance(attention_mask, PackMask):
        raise NotImplementedError("it builds its own attention mask")
    _refuse_extra_tensors(options)
    if getattr(module, "compressor", None) is not None:  # in DeepSeek V4; it may add none on the probe's few tokens
        raise NotImplementedError("it also attends to compressed keys")

    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    mesh = attention_mask.context_mesh
    sinks = None if s_aux is None else _own_sinks(s_aux, q.shape[1], mesh)
    q, k, v = (all_tokens(x, mesh) for x in (q, repeat_heads(k, mesh), repeat_heads(v, mesh)))
    contexts = attention_mask.last_layer_contexts if hasattr(module, LAST_LAYER) else attention_mask.contexts
    skips_queries = contexts.query_lengths != contexts.lengths
    if skips_queries:
        q = q.index_select(0, contexts.query_indices)
    head_dim = q.shape[2]
    value_dim = v.shape[2]
    if value_dim < head_dim:  # as in latent attention (MLA). The kernels take one head dimension
        v = F.pad(v, (0, head_dim - value_dim))

    scale = head_dim**-0.5 if scaling is None else scaling
    output, kernel = _attend(q, k, v, attention_mask, contexts, scale, softcap, sinks)
    if sinks is not None:
        kernel += ", with sinks"
    record(module, AttentionLayer(key.shape[1], head_dim, contexts.window, kernel))

    if value_dim < head_dim:
        output = output[..., :value_dim].contiguous()
    output = output.to(query.dtype)
    if skips_queries:
        output = output.new_zeros(len(k), *output.shape[1:]).index_copy(0, contexts.query_indices, output)
    return own_tokens(output, mesh)[None], None


AttentionInterface.register(IMPLEMENTATION, _pack_attention)
AttentionMaskInterface.register(IMPLEMENTATION, PackMask)
