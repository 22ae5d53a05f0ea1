"""Matmuls with fp32 results, and a linear layer for CPUs that always multiplies in fp32.

Without bf16 instructions, torch's bf16 matmuls are 10 to 50 times slower than fp32. So the layer upcasts its operands,
multiplies in fp32 and rounds the result, which is also what tensor cores do.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_rl_lite.ops.backends import cpu, heap
from nemo_rl_lite.utils.compat.torch_ops import cpu_has_bf16_instructions, tensor_version, untracked_view


def emulates_bf16(device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether this is bf16 on a CPU that has no bf16 instructions."""
    if device.type != "cpu" or dtype != torch.bfloat16:
        return False
    return not cpu_has_bf16_instructions()


def matmul(a: Tensor, b: Tensor, add_to: Tensor | None = None) -> Tensor:
    """Computes a @ b with an fp32 result. If `add_to` is given, adds the result to it in place.

    a: (m, k) and b: (k, n), in fp32 or, on a GPU only, in 16 bits. add_to: (m, n), contiguous.
    """
    if a.dtype != torch.float32:
        if add_to is None:
            return torch.mm(a, b, out_dtype=torch.float32)
        return torch.addmm(add_to, a, b, out_dtype=torch.float32, out=add_to)
    m, k = a.shape
    b_rows, n = b.shape
    if not cpu.supports(a, b) or k != b_rows:  # torch raises the error for a mismatch
        return a @ b if add_to is None else add_to.addmm_(a, b)
    a = _with_unit_stride(a)
    b = _with_unit_stride(b)
    result = heap.empty(m, n) if add_to is None else add_to
    cpu.call("matmul", m, n, k, a, *a.stride(), b, *b.stride(), result, add_to is not None)
    return result


def _with_unit_stride(matrix: Tensor) -> Tensor:
    return matrix if 1 in matrix.stride() else matrix.contiguous()


class _Origin(NamedTuple):
    """How to recompute a tensor: function(*inputs), as long as the tensor is still at `version`."""

    function: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]
    version: int


def recompute_in_backward(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Returns function(*inputs), marked so that `wide_linear` recomputes it in backward instead of saving it.

    That saves memory for a cheap function that saves its inputs anyway.
    """
    result: Any = function(*inputs)
    if not torch.compiler.is_compiling() and result.requires_grad and result.is_cpu:
        result.origin = _Origin(function, inputs, tensor_version(result))
    return result


def _origin_of(x: Tensor) -> _Origin | None:
    if torch.compiler.is_compiling():
        return None
    origin = getattr(x, "origin", None)
    if origin is None or origin.version != tensor_version(x):  # the model may have changed x in place
        return None
    return origin


def _fp32_matrix(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).float()


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = matmul(_fp32_matrix(x), weight.float().T)
    if bias is not None:
        y.add_(bias)
    y = y.to(x.dtype)
    return untracked_view(y, (*x.shape[:-1], weight.shape[0]))  # the model may change it in place


class _WideLinear(torch.autograd.Function):
    """Saves the original operands for backward. Plain autograd would save their fp32 copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, origin: _Origin | None) -> Tensor:
        if origin is None:
            ctx.recompute = None
            ctx.save_for_backward(weight, x)
        else:
            ctx.recompute = origin.function
            ctx.save_for_backward(weight, *origin.inputs)
        return _linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (dy,) = grads
        weight, *saved = ctx.saved_tensors
        needs_dx, needs_dw, needs_db = ctx.needs_input_grad[:3]
        dy_matrix = _fp32_matrix(dy)
        dx = dw = db = None
        if needs_dw:
            x = saved[0] if ctx.recompute is None else ctx.recompute(*saved)
            dw = matmul(dy_matrix.T, _fp32_matrix(x)).to(weight.dtype)
        if needs_dx:
            dx = matmul(dy_matrix, weight.float()).to(dy.dtype)
            dx = dx.view(*dy.shape[:-1], weight.shape[1])
        if needs_db:
            db = dy_matrix.sum(0).to(weight.dtype)
        return dx, dw, db, None


def wide_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes F.linear in fp32, and rounds the result to x's dtype.

    x: (..., in_features). weight: (out_features, in_features). Returns (..., out_features).
    """
    if not torch.is_grad_enabled():
        return _linear(x, weight, bias)
    return _WideLinear.apply(x, weight, bias, _origin_of(x))
