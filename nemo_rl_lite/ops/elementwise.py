"""Fused SwiGLU and RoPE, each one pass through memory on the tensors that our kernels support.

On the meta device they compute nothing, but save the same tensors as on a GPU. That sizes a layer's activations.
"""

from ctypes import c_int, c_longlong
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl_lite.ops.backends import cpu, cuda, heap, kernel_name

SOURCE = "elementwise.cu"


def _supports(*tensors: Tensor) -> bool:
    return cpu.supports(*tensors) or cuda.supports(*tensors) or tensors[0].is_meta


def _empty_like(x: Tensor) -> Tensor:
    return heap.empty(*x.shape, dtype=x.dtype) if x.is_cpu else x.new_empty(x.shape)


def _call_elementwise(name: str, x: Tensor, *others: Tensor) -> None:
    """Calls an element-wise kernel on contiguous tensors of one shape and dtype."""
    count = x.numel()
    kernel = kernel_name(name, x.dtype)
    if x.is_cuda:
        cuda.launch(SOURCE, kernel, cuda.blocks_for(count), x, *others, c_longlong(count))
    elif x.is_cpu:
        cpu.call(kernel, count, x, *others)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        y = _empty_like(gate)
        _call_elementwise("swiglu", gate, up, y)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        (dy,) = grads
        gate, up = ctx.saved_tensors
        d_gate = _empty_like(gate)
        d_up = _empty_like(up)
        _call_elementwise("swiglu_backward", gate, up, dy.contiguous(), d_gate, d_up)
        return d_gate, d_up


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Computes silu(gate) * up."""
    if _supports(gate, up) and gate.shape == up.shape and gate.dtype == up.dtype:
        return _SwiGLU.apply(gate.contiguous(), up.contiguous())
    return F.silu(gate) * up


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    """Calls the RoPE kernel. With `backward`, x is the output's gradient and the result is the input's."""
    token_major = x.transpose(1, 2).contiguous()  # no copy: the model's projections have this layout
    _, tokens, heads, head_dim = token_major.shape
    y = _empty_like(token_major)
    kernel = kernel_name("rope", x.dtype, cos.dtype)
    if x.is_cuda:
        pairs = head_dim // 2
        threads = tokens * heads * cuda.ceil_div(pairs, cuda.VEC)
        blocks = cuda.ceil_div(threads, cuda.BLOCK)
        sizes = (c_int(tokens), c_int(heads), c_int(pairs))
        cuda.launch(SOURCE, kernel, blocks, token_major, cos, sin, y, *sizes, c_int(backward))
    elif x.is_cpu:
        cpu.call(kernel, tokens, heads, head_dim, token_major, cos, sin, backward, y)
    return y.transpose(1, 2)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, backward=False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (dy,) = grads
        cos, sin = ctx.saved_tensors
        dx = _rotate(dy, cos, sin, backward=True)
        return dx, None, None


def can_rope(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Returns whether `rope` supports these tensors.

    x: (1, heads, tokens, head_dim), with an even head_dim.
    cos, sin: (1, tokens, head_dim), in x's dtype or fp32, with no gradient.
    """
    if not _supports(x, cos, sin) or x.dim() != 4:
        return False
    batch, _, tokens, head_dim = x.shape
    shapes_fit = batch == 1 and head_dim % 2 == 0 and cos.shape == sin.shape == (1, tokens, head_dim)
    dtypes_fit = cos.dtype == sin.dtype and cos.dtype in (x.dtype, torch.float32)
    angles_are_trained = cos.requires_grad or sin.requires_grad
    return shapes_fit and dtypes_fit and not angles_are_trained


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies RoPE in one kernel, bitwise equal to `plain_rope`. The tensors must pass `can_rope`."""
    return _Rope.apply(x, cos.contiguous(), sin.contiguous())


def plain_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies RoPE in PyTorch operations, pairing feature i with i + head_dim / 2. The result has x's dtype."""
    first, second = x.chunk(2, dim=-1)
    y = x * cos + torch.cat([-second, first], dim=-1) * sin
    return y.to(x.dtype)
