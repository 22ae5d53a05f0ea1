"""SwiGLU and RoPE, each as one pass through memory where our CPU kernels serve."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl_lite.ops import heap, native


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        native.call("swiglu", gate.numel(), gate, up, y := heap.empty(*gate.shape))
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        gate, up = ctx.saved_tensors
        d_gate, d_up = heap.empty(*gate.shape), heap.empty(*up.shape)
        native.call("swiglu_backward", gate.numel(), gate, up, grads[0].contiguous(), d_gate, d_up)
        return d_gate, d_up


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    if native.serves(gate, up) and gate.shape == up.shape:
        return _SwiGLU.apply(gate.contiguous(), up.contiguous())
    return F.silu(gate) * up


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    by_row = x.transpose(1, 2).contiguous()  # which is how it lies already
    native.call("rope", *by_row.shape[1:], by_row, cos, sin, backward, y := heap.empty(*by_row.shape))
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
    """For one row of (1, heads, rows, width), with fixed angles over its whole width."""
    fits = x.dim() == 4 and cos.shape == sin.shape == (1, *x.shape[2:]) and len(x) == 1 and not x.shape[3] % 2
    return native.serves(x, cos, sin) and fits and not (cos.requires_grad or sin.requires_grad)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The bits of Llama's x * cos + rotate_half(x) * sin."""
    return _Rope.apply(x, cos.contiguous(), sin.contiguous())
