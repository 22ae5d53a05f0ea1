"""FP8 casts that report what they lose, and a linear layer whose three products run on torch._scaled_mm."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl_lite.ops.backends import cuda as cuda_backend
from nemo_rl_lite.ops.fp8 import cuda as fp8_cuda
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
    if cuda_backend.supports(x):
        return _cast_on_gpu(x, scale, dtype, None)
    largest, wide = torch.finfo(dtype).max, x.detach().float()
    sizes = wide.abs()
    amax = sizes.amax() if x.numel() else sizes.new_zeros(())
    non_zero = torch.count_nonzero(sizes.bool())
    saturated = torch.count_nonzero(sizes.mul_(scale) > largest)
    data = torch.mul(wide, scale, out=sizes).clamp_(-largest, largest).to(dtype)  # the cast alone may overflow
    return Quantized(data, amax, saturated, non_zero - torch.count_nonzero(data.view(torch.uint8) & 0x7F))


def _cast_on_gpu(x: Tensor, scale: Tensor, dtype: torch.dtype, transposed: Tensor | None) -> Quantized:
    data, amax, counts = fp8_cuda.cast(as_rows(x.detach()), scale, dtype, transposed)
    return Quantized(data.view(x.shape), amax, *counts.unbind())


def _padding(size: int) -> int:
    return -size % _MULTIPLE if size else _MULTIPLE


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Row-major, with that many more rows and columns of zeros, which change no product."""
    codes = matrix.view(torch.uint8)  # few operators take FP8
    if rows or columns:
        codes = F.pad(codes, (0, columns, 0, rows))
    # Through one dimension, since a single row counts as contiguous with any stride, and cuBLAS reads that stride.
    return codes.contiguous().view(-1).view(codes.shape).view(matrix.dtype)


def _new_transpose(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    return matrix.new_empty(matrix.shape[1], len(matrix) + _padding(len(matrix)), dtype=dtype)


def transpose(data: Tensor) -> Tensor:
    """The transpose of a contiguous FP8 matrix: row-major, with its rows padded for a product."""
    if not (data.is_cuda and data.numel()):
        return _padded(data.T, 0, _padding(len(data)))
    transposed = _new_transpose(data, data.dtype)
    fp8_cuda.transpose(data, transposed)
    return transposed


def quantize_and_transpose(matrix: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Quantized, Tensor]:
    """`quantize`, and the `transpose` of its data. A GPU writes both in one pass."""
    if not cuda_backend.supports(matrix):
        cast = quantize(matrix, scale, dtype)
        return cast, transpose(cast.data)
    transposed = _new_transpose(matrix, dtype)
    return _cast_on_gpu(matrix, scale, dtype, transposed), transposed


def fp8_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scales: Tensor,
    record: Record,
    quantized_x: Quantized | None = None,
    quantized_weight: Quantized | None = None,
) -> Tensor:
    """F.linear in fp32 or bf16, with E4M3 operands and an E5M2 output gradient.

    `scales` holds the input's, the weight's and the output gradient's. `record` gets their `Quantized` in that order,
    once in each backward and never in a forward. An operand that has been cast already, with its scale, can be given.
    """
    x8 = quantize(x, scales[0], FORWARD) if quantized_x is None else quantized_x
    weight8 = quantize(weight, scales[1], FORWARD) if quantized_weight is None else quantized_weight
    return _Fp8Linear.apply(x, weight, bias, scales, record, x8, weight8)


def _product(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """a @ b.T + bias, unscaled. Row-major times column-major is the one layout that every GPU takes."""
    if bias is not None and dtype == torch.float32:  # CUDA adds a bias only to 16-bit results
        return _product(a, a_scale, b, b_scale, dtype).add_(bias)
    if bias is not None:
        bias = F.pad(bias, (0, _padding(len(bias))))
    left = _padded(a, 0 if len(a) else _MULTIPLE, _padding(a.shape[1]))  # CUDA takes any number of rows here
    right = _padded(b, *map(_padding, b.shape))
    inverses = a_scale.reciprocal(), b_scale.reciprocal()  # new tensors, so aligned to 16 bytes as cuBLASLt needs
    padded = torch._scaled_mm(left, right.T, *inverses, bias=bias, out_dtype=dtype)
    return padded[: len(a), : len(b)].contiguous()


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scales: Tensor,
        record: Record,
        x8: Quantized,
        weight8: Quantized,
    ) -> Tensor:
        ctx.record = record
        ctx.save_for_backward(scales.clone(), *x8, *weight8)  # the scales' table may be written before backward
        y = _product(as_rows(x8.data), scales[0], weight8.data, scales[1], x.dtype, bias)
        return y.view(*x.shape[:-1], len(weight)).detach()  # autograd would forbid in-place changes to a view

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        dy = grads[0]
        scales, *saved = ctx.saved_tensors
        x8, weight8 = Quantized(*saved[:4]), Quantized(*saved[4:])
        dx = dw = db = None
        if ctx.needs_input_grad[1]:
            dy8, dy8_transposed = quantize_and_transpose(as_rows(dy), scales[2], GRADIENT)
            dw = _product(dy8_transposed, scales[2], transpose(as_rows(x8.data)), scales[0], dy.dtype)
        else:
            dy8 = quantize(as_rows(dy), scales[2], GRADIENT)
        if ctx.needs_input_grad[0]:
            dx = _product(dy8.data, scales[2], transpose(as_rows(weight8.data)), scales[1], dy.dtype)
            dx = dx.view(x8.data.shape)
        if ctx.needs_input_grad[2]:
            db = as_rows(dy).sum(0)
        ctx.record(x8, weight8, dy8._replace(data=dy8.data.view(dy.shape)))
        return dx, dw, db, None, None, None, None
