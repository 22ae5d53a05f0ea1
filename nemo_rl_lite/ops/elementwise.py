"""SwiGLU and RoPE, each as one pass through memory where our kernels serve.

On the meta device they only keep what they would on a GPU, which is how a layer's activations are sized.
"""

from ctypes import c_int, c_longlong
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl_lite.ops.backends import cpu, cuda, heap

SOURCE = "elementwise.cu"


def _served(*tensors: Tensor) -> bool:
    return cpu.supports(*tensors) or cuda.supports(*tensors) or tensors[0].is_meta


def _empty_like(x: Tensor) -> Tensor:
    return heap.empty(*x.shape) if x.is_cpu else x.new_empty(x.shape)


def _run(kernel: str, x: Tensor, *others: Tensor) -> None:
    """Runs an element-wise kernel over contiguous tensors of one shape and dtype."""
    count = x.numel()
    if x.is_cuda:
        cuda.launch(SOURCE, cuda.kernel_name(kernel, x.dtype), cuda.blocks_for(count), x, *others, c_longlong(count))
    elif x.is_cpu:
        cpu.call(kernel, count, x, *others)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        y = _empty_like(gate)
        _run("swiglu", gate, up, y)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        gate, up = ctx.saved_tensors
        d_gate, d_up = _empty_like(gate), _empty_like(up)
        _run("swiglu_backward", gate, up, grads[0].contiguous(), d_gate, d_up)
        return d_gate, d_up


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    if _served(gate, up) and (gate.shape, gate.dtype) == (up.shape, up.dtype):
        return _SwiGLU.apply(gate.contiguous(), up.contiguous())
    return F.silu(gate) * up


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    by_row = x.transpose(1, 2).contiguous()  # which is how it lies already
    _, rows, heads, width = by_row.shape
    y = _empty_like(by_row)
    if x.is_cuda:
        blocks = cuda.ceil_div(rows * heads * cuda.ceil_div(width // 2, cuda.VEC), cuda.BLOCK)
        layout = map(c_int, (rows, heads, width // 2, backward))
        cuda.launch(SOURCE, cuda.kernel_name("rope", x.dtype, cos.dtype), blocks, by_row, cos, sin, y, *layout)
    elif x.is_cpu:
        cpu.call("rope", rows, heads, width, by_row, cos, sin, backward, y)
    return y.transpose(1, 2)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin, backward=False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotated(grads[0], cos, sin, backward=True), None, None


def can_rope(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """For one row of (1, heads, rows, width), with fixed angles over its whole width, in its dtype or in fp32."""
    fits = x.dim() == 4 and cos.shape == sin.shape == (1, *x.shape[2:]) and len(x) == 1 and not x.shape[3] % 2
    typed = cos.dtype == sin.dtype and cos.dtype in (x.dtype, torch.float32)
    return _served(x, cos, sin) and fits and typed and not (cos.requires_grad or sin.requires_grad)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The bits of `plain_rope`, for tensors that `can_rope`."""
    return _Rope.apply(x, cos.contiguous(), sin.contiguous())


def plain_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns each pair of features, one from either half, by its angle. The result has x's dtype."""
    first, second = x.chunk(2, dim=-1)
    return (x * cos + torch.cat([-second, first], dim=-1) * sin).to(x.dtype)
