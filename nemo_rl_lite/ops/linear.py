"""Matmuls that sum in fp32, and a linear layer that is built on them.

Without bf16 instructions, torch's bf16 matmuls are many times slower than fp32. Widening the operands gives the same
products, so that is what both our kernel and the fallback do there.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_rl_lite.ops.backends import cpu, cuda, heap, kernel_name
from nemo_rl_lite.ops.invariance import float32_matmul, is_batch_invariant
from nemo_rl_lite.utils.compat.torch_ops import cpu_has_amx, cpu_has_bf16_instructions, tensor_version, untracked_view


def emulates_bf16(device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether this is bf16 on a CPU that has no bf16 instructions."""
    if device.type != "cpu" or dtype != torch.bfloat16:
        return False
    return not cpu_has_bf16_instructions()


def uses_our_matmul(device: torch.device, dtype: torch.dtype, compiled: bool = False, invariant: bool = False) -> bool:
    """Returns whether linear layers take `wide_linear`: where it is faster than torch's, or alone is `invariant`."""
    if invariant and (device.type == "cpu" or dtype == torch.float32):
        return True
    if emulates_bf16(device, dtype):
        return True
    if device.type != "cpu" or compiled or (dtype == torch.bfloat16 and cpu_has_amx()):
        return False
    return cpu.supports(torch.ones(1, dtype=dtype))


def describe_cpu_bf16(compiled: bool, invariant: bool) -> str:
    """Says how this CPU multiplies bf16, for the start-up message."""
    device = torch.device("cpu")
    if emulates_bf16(device, torch.bfloat16):
        return "this CPU lacks bf16 instructions, so bf16 operands are multiplied in fp32"
    ours = "multiply bf16 with AVX-512 BF16" if cpu.has_bf16_dot() else "widen bf16 to fp32"
    if uses_our_matmul(device, torch.bfloat16, compiled, invariant):
        unused = "; policy.generation.exact=false would let the linears use this CPU's AMX" if cpu_has_amx() else ""
        return f"linears, attention and the head {ours}{unused}"
    reason = ", which can use this CPU's AMX" if cpu_has_amx() else ""
    return f"linears take PyTorch's bf16 matmul{reason}; attention and the head {ours}"


def matmul(a: Tensor, b: Tensor, add_to: Tensor | None = None) -> Tensor:
    """Computes a @ b with an fp32 result. If `add_to` is given, adds the result to it in place.

    a: (m, k) and b: (k, n), of one dtype. add_to: fp32 (m, n), contiguous.
    """
    if a.is_cuda and a.dtype != torch.float32:
        if add_to is None:
            return torch.mm(a, b, out_dtype=torch.float32)
        return torch.addmm(add_to, a, b, out_dtype=torch.float32, out=add_to)
    if add_to is None and cuda.supports(a, b) and is_batch_invariant():
        return float32_matmul(a, b)
    if not _kernel_takes(a, b):
        return a.float() @ b.float() if add_to is None else add_to.addmm_(a.float(), b.float())
    result = heap.empty(len(a), b.shape[1]) if add_to is None else add_to
    _call_kernel(a, b, result, add=add_to is not None)
    return result


def _rounded_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Computes matmul(a, b).to(a.dtype), without storing the fp32 result."""
    if not _kernel_takes(a, b):
        return matmul(a, b).to(a.dtype)
    result = heap.empty(len(a), b.shape[1], dtype=a.dtype)
    _call_kernel(a, b, result, add=False)
    return result


def _kernel_takes(a: Tensor, b: Tensor) -> bool:
    return cpu.supports(a, b) and a.dtype == b.dtype and a.shape[1] == len(b)  # torch reports a mismatch of shapes


def _call_kernel(a: Tensor, b: Tensor, result: Tensor, add: bool) -> None:
    a = _with_unit_stride(a)
    b = _with_unit_stride(b)
    kernel = kernel_name("matmul", a.dtype, result.dtype)
    cpu.call(kernel, *result.shape, len(b), a, *a.stride(), b, *b.stride(), result, add)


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


def _as_matrix(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        y = _rounded_matmul(_as_matrix(x), weight.T)
    else:
        y = matmul(_as_matrix(x), weight.T)
        y = y.add_(bias).to(x.dtype)
    return untracked_view(y, (*x.shape[:-1], weight.shape[0]))  # the model may change it in place


class _WideLinear(torch.autograd.Function):
    """Saves the original operands for backward, never a widened copy."""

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
        dy_matrix = _as_matrix(dy)
        dx = dw = db = None
        if needs_dw:
            x = saved[0] if ctx.recompute is None else ctx.recompute(*saved)
            dw = _rounded_matmul(dy_matrix.T, _as_matrix(x))
        if needs_dx:
            dx = _rounded_matmul(dy_matrix, weight)
            dx = dx.view(*dy.shape[:-1], weight.shape[1])
        if needs_db:
            db = dy_matrix.sum(0, dtype=torch.float32).to(weight.dtype)
        return dx, dw, db, None


def wide_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes F.linear with fp32 sums, and rounds the result to x's dtype.

    x: (..., in_features). weight: (out_features, in_features). Returns (..., out_features).
    """
    if not torch.is_grad_enabled():
        return _linear(x, weight, bias)
    return _WideLinear.apply(x, weight, bias, _origin_of(x))
