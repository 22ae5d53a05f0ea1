"""Matrix products on a CPU, always in fp32.

Without bf16 instructions, torch's bf16 products are 10 to 50 times slower than fp32. There the operands are widened,
multiplied in fp32 and the result rounded, which is also what tensor cores do.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nemo_rl_lite.ops.backends import cpu, heap


def emulates_bf16(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or dtype != torch.bfloat16:
        return False
    return not (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def matmul(a: Tensor, b: Tensor, add_to: Tensor | None = None) -> Tensor:
    """Of two matrices, in fp32. Only a GPU takes narrower ones. `add_to` is contiguous, and is changed in place."""
    if a.dtype != torch.float32:
        if add_to is None:
            return torch.mm(a, b, out_dtype=torch.float32)
        return torch.addmm(add_to, a, b, out_dtype=torch.float32, out=add_to)
    (rows, depth), (b_depth, columns) = a.shape, b.shape
    if not cpu.supports(a, b) or depth != b_depth:  # torch words the mismatch
        return a @ b if add_to is None else add_to.addmm_(a, b)
    a, b = (matrix if 1 in matrix.stride() else matrix.contiguous() for matrix in (a, b))
    result = heap.empty(rows, columns) if add_to is None else add_to
    cpu.call("matmul", rows, columns, depth, a, *a.stride(), b, *b.stride(), result, add_to is not None)
    return result


def recompute_in_backward(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """For a cheap function that keeps its inputs anyway: a `wide_linear` of its result keeps those instead."""
    result: Any = function(*inputs)
    if not torch.compiler.is_compiling() and result.requires_grad and result.is_cpu:
        result.origin = function, inputs, result._version
    return result


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = matmul(x.reshape(-1, x.shape[-1]).float(), weight.float().T)
    y = (y if bias is None else y.add_(bias)).to(x.dtype)
    return torch.ops.aten._unsafe_view.default(
        y, (*x.shape[:-1], weight.shape[0])
    )  # a view could not be changed in place


class _WideLinear(torch.autograd.Function):
    """Plain autograd would keep the fp32 copies of bf16 operands for backward; this keeps the originals."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, origin: Any) -> Tensor:
        ctx.remake, sources = origin or (None, (x,))
        ctx.save_for_backward(weight, *sources)
        return _linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *sources), needed, dx, dw = ctx.saved_tensors, ctx.needs_input_grad, None, None
        dy = grads[0].reshape(-1, len(weight)).float()
        if needed[1]:
            x = ctx.remake(*sources) if ctx.remake else sources[0]
            dw = matmul(dy.T, x.reshape(-1, x.shape[-1]).float()).to(weight.dtype)
        if needed[0]:
            dx = matmul(dy, weight.float()).to(grads[0].dtype).view(*grads[0].shape[:-1], weight.shape[1])
        return dx, dw, dy.sum(0).to(weight.dtype) if needed[2] else None, None


def wide_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not torch.is_grad_enabled():
        return _linear(x, weight, bias)
    origin = None if torch.compiler.is_compiling() else getattr(x, "origin", None)
    is_unchanged = origin and origin[2] == x._version  # the model might have changed it in place
    return _WideLinear.apply(x, weight, bias, origin[:2] if origin and is_unchanged else None)
