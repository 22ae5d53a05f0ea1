"""torch's private APIs that the operators use. Tested with torch 2.13.

Each is looked up when it is called, so this module also imports on a torch that lacks one.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


def cpu_has_amx() -> bool:
    """Returns whether the CPU has AMX. The public `get_capabilities` is only in recent torch."""
    return torch.cpu._is_amx_tile_supported()


def cpu_has_bf16_instructions() -> bool:
    """Returns whether the CPU has AVX512-BF16 or AMX."""
    return torch.cpu._is_avx512_bf16_supported() or cpu_has_amx()


def profiler_is_enabled() -> bool:
    """Returns whether a profiler is recording. No public function does, and an idle `record_function` is slow."""
    return torch.autograd.profiler._is_profiler_enabled  # `_profiler_enabled()` misses one that records all threads


def tensor_version(tensor: Tensor) -> int:
    """Returns autograd's count of in-place changes to a tensor. torch has a public way to increment it, not to read."""
    return tensor._version


def untracked_view(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshapes a tensor that nothing else refers to, without a copy and without marking the result as a view.

    Autograd forbids in-place changes to a public `view` that a custom Function returns.
    """
    return torch.ops.aten._unsafe_view.default(tensor, shape)


def scaled_mm(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    """Computes (a * a_scale) @ (b * b_scale) + bias from FP8 matrices, on a GPU or a CPU.

    a: (m, k), row-major. b: (k, n), column-major. The scales are 0-dim fp32.
    The public `F.scaled_mm` calls another operator, `_scaled_mm_v2`, on which our FP8 layers are not tested.
    """
    return torch._scaled_mm(a, b, a_scale, b_scale, bias=bias, out_dtype=out_dtype)


def layer_norm_backward(
    dy: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor, needs_bias_grad: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the gradients of LayerNorm's input, weight and bias. No public function takes saved statistics.

    dy, x: (..., hidden). mean, rstd: (..., 1). weight: (hidden,).
    """
    bias = weight  # only its shape is read
    output_mask = [True, True, needs_bias_grad]
    dx, dw, db = torch.ops.aten.native_layer_norm_backward(dy, x, weight.shape, mean, rstd, weight, bias, output_mask)
    return dx, dw, db if needs_bias_grad else None


class Seqlens(NamedTuple):
    """The sequences' boundaries in a variable-length FlashAttention call, in the order that its operators take."""

    cu_seqlens_q: Tensor  # int32 (sequences + 1,)
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


def _flash_options(scale: float, window: int | None) -> dict[str, Any]:
    """Returns the keyword arguments for a causal or sliding-window mask, aligned to each sequence's last key."""
    return {
        "dropout_p": 0.0,
        "is_causal": window is None,
        "scale": scale,
        "window_size_left": window - 1 if window else -1,
        "window_size_right": 0,
    }


def flash_attention_forward(
    q: Tensor, k: Tensor, v: Tensor, seqlens: Seqlens, scale: float, window: int | None
) -> tuple[Tensor, Tensor]:
    """Computes causal variable-length attention on a GPU. Returns the output and the logsumexp.

    q: (queries, heads, head_dim). k, v: (keys, kv_heads, head_dim).
    The public `varlen_attn` saves k and v for backward. Ours are large copies, which we make again instead.
    """
    # For single queries it would split the keys among thread blocks, and sum them in another order.
    seqlens = seqlens._replace(max_seqlen_q=max(2, seqlens.max_seqlen_q))
    output, logsumexp, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, *seqlens, return_debug_mask=False, **_flash_options(scale, window)
    )
    return output, logsumexp


@functools.cache
def has_paged_flash() -> bool:
    """Returns whether FlashAttention reads a paged KV cache. GPU containers often have a torch that is too old to."""
    names = {argument.name for argument in torch.ops.aten._flash_attention_forward.default._schema.arguments}
    return {"block_table", "num_splits"} <= names


def flash_attention_paged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seqlens: Seqlens,
    lengths: Tensor,
    page_table: Tensor,
    scale: float,
    window: int | None,
) -> Tensor:
    """Like `flash_attention_forward`, bitwise, for k and v of (pages, page_size, kv_heads, head_dim).

    With one split, the paged kernel takes the other's blocks of keys. The public `varlen_attn` may choose cuDNN.
    """
    paging = {"seqused_k": lengths, "block_table": page_table, "num_splits": 1}
    output, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, *seqlens, return_debug_mask=False, **_flash_options(scale, window), **paging
    )
    return output


def flash_attention_backward(
    d_output: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    seqlens: Seqlens,
    scale: float,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of q, k and v for a call of `flash_attention_forward`. No public function does."""
    # Without dropout, the kernel reads neither.
    rng_state = q.new_empty(2, dtype=torch.uint64)
    unused = q.new_empty(0)
    options = _flash_options(scale, window)
    return torch.ops.aten._flash_attention_backward(
        d_output, q, k, v, output, logsumexp, *seqlens, rng_state=rng_state, unused=unused, **options
    )
