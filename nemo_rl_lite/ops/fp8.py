"""FP8 casts that report what they lose, and a linear layer whose three products run on torch._scaled_mm."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl_lite.ops.rms_norm import as_rows

FORWARD = torch.float8_e4m3fn
GRADIENT = torch.float8_e5m2
_MULTIPLE = 16  # CUDA takes no other sizes


class Quantized(NamedTuple):
    data: Tensor  # x * scale, rounded to nearest even; infinities saturate too, and NaN stays NaN
    amax: Tensor  # max |x|, before scaling
    saturated: Tensor  # how many |x * scale| lie above the format's largest value
    underflowed: Tensor  # how many non-zero x became zero


Record = Callable[[Quantized, Quantized, Quantized], None]


def quantize(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Quantized:
    """`scale` is a 0-dim fp32 tensor on x's device. Nothing here waits for the device."""
    largest, wide = torch.finfo(dtype).max, x.detach().float()
    sizes = wide.abs()
    amax = sizes.amax() if x.numel() else sizes.new_zeros(())
    non_zero = torch.count_nonzero(sizes.bool())
    saturated = torch.count_nonzero(sizes.mul_(scale) > largest)
    data = torch.mul(wide, scale, out=sizes).clamp_(-largest, largest).to(dtype)  # the cast alone may overflow
    return Quantized(data, amax, saturated, non_zero - torch.count_nonzero(data.view(torch.uint8) & 0x7F))


def fp8_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor, record: Record, quantized_x: Quantized | None = None
) -> Tensor:
    """F.linear in fp32 or bf16, with E4M3 operands and an E5M2 output gradient.

    `scales` holds the input's, the weight's and the output gradient's. `record` gets their `Quantized` in that order,
    once in each backward and never in a forward. `quantized_x` stands in for quantize(x, scales[0], FORWARD).
    """
    return _Fp8Linear.apply(x, weight, bias, scales, record, quantized_x)


def _padding(size: int) -> int:
    return -size % _MULTIPLE if size else _MULTIPLE


def _operand(matrix: Tensor) -> Tensor:
    """Row-major, and padded with zeros, which change no product."""
    rows, columns = map(_padding, matrix.shape)
    codes = matrix.view(torch.uint8)  # few operators take FP8
    return (F.pad(codes, (0, columns, 0, rows)) if rows or columns else codes).contiguous().view(matrix.dtype)


def _product(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """a @ b.T + bias, unscaled. Row-major times column-major is the one layout that every GPU takes."""
    if bias is not None and dtype == torch.float32:  # CUDA adds a bias only to 16-bit results
        return _product(a, a_scale, b, b_scale, dtype).add_(bias)
    if bias is not None:
        bias = F.pad(bias, (0, _padding(len(bias))))
    inverses = a_scale.reciprocal(), b_scale.reciprocal()  # new tensors, so aligned to 16 bytes as cuBLASLt needs
    padded = torch._scaled_mm(_operand(a), _operand(b).T, *inverses, bias=bias, out_dtype=dtype)
    return padded[: len(a), : len(b)].contiguous()


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor, record: Record, x8: Quantized | None
    ) -> Tensor:
        x8 = quantize(x, scales[0], FORWARD) if x8 is None else x8
        weight8 = quantize(weight, scales[1], FORWARD)
        ctx.record = record
        ctx.save_for_backward(scales.clone(), *x8, *weight8)  # the scales' table may be written before backward
        y = _product(as_rows(x8.data), scales[0], weight8.data, scales[1], x.dtype, bias)
        return y.view(*x.shape[:-1], len(weight)).detach()  # autograd would forbid in-place changes to a view

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (dy,), (scales, *saved) = grads, ctx.saved_tensors
        x8, weight8, dy8 = Quantized(*saved[:4]), Quantized(*saved[4:]), quantize(dy, scales[2], GRADIENT)
        ctx.record(x8, weight8, dy8)
        dx = dw = db = None
        if ctx.needs_input_grad[0]:
            dx = _product(as_rows(dy8.data), scales[2], weight8.data.T, scales[1], dy.dtype).view(x8.data.shape)
        if ctx.needs_input_grad[1]:
            dw = _product(as_rows(dy8.data).T, scales[2], as_rows(x8.data).T, scales[0], dy.dtype)
        if ctx.needs_input_grad[2]:
            db = as_rows(dy).sum(0)
        return dx, dw, db, None, None, None
