"""SiLU and GELU's tanh form on a CPU. Unlike PyTorch's, an element's rounding does not depend on where it lies."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_rl_lite.ops.backends import cpu, heap, kernel_name


class Activation(NamedTuple):
    """The function x * sigmoid(linear * x + cubic * x^3)."""

    linear: float
    cubic: float


SILU = Activation(1.0, 0.0)
GELU_TANH = Activation(math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715)


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: Activation) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(x)
        y = heap.empty(*x.shape, dtype=x.dtype)
        cpu.call(kernel_name("activation", x.dtype), x.numel(), *activation, x, y)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (dy,) = grads
        (x,) = ctx.saved_tensors
        dx = heap.empty(*x.shape, dtype=x.dtype)
        cpu.call(kernel_name("activation_backward", x.dtype), x.numel(), *ctx.activation, x, dy.contiguous(), dx)
        return dx, None


def activate(x: Tensor, activation: Activation) -> Tensor:
    """Applies an activation to a tensor that passes `cpu.supports`."""
    return _Activate.apply(x.contiguous(), activation)
