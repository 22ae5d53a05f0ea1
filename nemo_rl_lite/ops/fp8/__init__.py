"""FP8 casts that count saturation and underflow, and a linear layer whose three matmuls run in FP8."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl_lite.ops.backends import cuda as cuda_backend
from nemo_rl_lite.ops.fp8 import cuda as fp8_cuda
from nemo_rl_lite.ops.rms_norm import as_matrix
from nemo_rl_lite.utils.compat.torch_ops import scaled_mm

FORWARD = torch.float8_e4m3fn
GRADIENT = torch.float8_e5m2
_MULTIPLE = 16  # CUDA's FP8 matmul takes only multiples of this as sizes
_MAGNITUDE_BITS = 0x7F  # all of an FP8 value but its sign


class Quantized(NamedTuple):
    """A tensor x cast to FP8, with the cast's statistics as 0-dim tensors."""

    data: Tensor  # x * scale, rounded to nearest even; infinities saturate too, and NaN stays NaN
    amax: Tensor  # max |x|, before scaling
    saturated: Tensor  # how many |x * scale| exceed the format's largest value
    underflowed: Tensor  # how many non-zero x became zero


Record = Callable[[Quantized, Quantized, Quantized], None]


def quantize(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Quantized:
    """Casts x * scale to an FP8 dtype, without a host sync. `scale` is a 0-dim fp32 tensor on x's device."""
    if cuda_backend.supports(x):
        return _cast_on_gpu(x, scale, dtype, None)
    largest = torch.finfo(dtype).max
    x = x.detach().float()
    magnitudes = x.abs()
    amax = magnitudes.amax() if x.numel() else magnitudes.new_zeros(())
    nonzero_before = torch.count_nonzero(magnitudes.bool())
    magnitudes.mul_(scale)
    saturated = torch.count_nonzero(magnitudes > largest)
    scaled = torch.mul(x, scale, out=magnitudes)  # reuses the buffer
    scaled.clamp_(-largest, largest)  # the cast alone may overflow
    data = scaled.to(dtype)
    nonzero_after = torch.count_nonzero(data.view(torch.uint8) & _MAGNITUDE_BITS)
    return Quantized(data, amax, saturated, underflowed=nonzero_before - nonzero_after)


def _cast_on_gpu(x: Tensor, scale: Tensor, dtype: torch.dtype, transposed: Tensor | None) -> Quantized:
    data, amax, counts = fp8_cuda.cast(as_matrix(x.detach()), scale, dtype, transposed)
    saturated, underflowed = counts.unbind()
    return Quantized(data.view(x.shape), amax, saturated, underflowed)


def _padding(size: int) -> int:
    """Returns what must be added to `size` to make it a positive multiple of _MULTIPLE."""
    return -size % _MULTIPLE if size else _MULTIPLE


def _pad(matrix: Tensor, extra_rows: int, extra_columns: int) -> Tensor:
    """Returns an FP8 matrix in row-major order, padded with zeros, which change no matmul's result."""
    codes = matrix.view(torch.uint8)  # few operators take FP8
    if extra_rows or extra_columns:
        codes = F.pad(codes, (0, extra_columns, 0, extra_rows))
    # Flattening resets the strides. A single row counts as contiguous with any stride, and cuBLAS reads that stride.
    flat = codes.contiguous().view(-1)
    return flat.view(codes.shape).view(matrix.dtype)


def _new_transposed(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    rows, columns = matrix.shape
    return matrix.new_empty(columns, rows + _padding(rows), dtype=dtype)


def transpose(data: Tensor) -> Tensor:
    """Transposes a contiguous FP8 matrix for a matmul: (rows, columns) to row-major (columns, padded rows)."""
    if not data.is_cuda or data.numel() == 0:
        return _pad(data.T, 0, _padding(len(data)))
    transposed = _new_transposed(data, data.dtype)
    fp8_cuda.transpose(data, transposed)
    return transposed


def quantize_and_transpose(matrix: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Quantized, Tensor]:
    """Returns `quantize`'s result and the `transpose` of its data. A GPU writes both in one pass."""
    if not cuda_backend.supports(matrix):
        quantized = quantize(matrix, scale, dtype)
        return quantized, transpose(quantized.data)
    transposed = _new_transposed(matrix, dtype)
    quantized = _cast_on_gpu(matrix, scale, dtype, transposed)
    return quantized, transposed


def fp8_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scales: Tensor,
    record: Record,
    quantized_x: Quantized | None = None,
    quantized_weight: Quantized | None = None,
) -> Tensor:
    """Computes F.linear with E4M3 operands and an E5M2 output gradient.

    x: (..., in_features), in fp32 or bf16. weight: (out_features, in_features). Returns (..., out_features).
    scales: (3,), for the input, the weight and the output's gradient. `record` gets their `Quantized` in that order,
    once in each backward and never in a forward. Pass an operand that is already cast, with its scale, to reuse it.
    """
    x8 = quantize(x, scales[0], FORWARD) if quantized_x is None else quantized_x
    weight8 = quantize(weight, scales[1], FORWARD) if quantized_weight is None else quantized_weight
    return _Fp8Linear.apply(x, weight, bias, scales, record, x8, weight8)


def _matmul(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """Computes (a / a_scale) @ (b / b_scale).T + bias. a: FP8 (m, k). b: FP8 (n, k). Returns (m, n), in `dtype`."""
    if bias is not None and dtype == torch.float32:  # CUDA adds a bias only to 16-bit results
        return _matmul(a, a_scale, b, b_scale, dtype).add_(bias)
    if bias is not None:
        bias = F.pad(bias, (0, _padding(len(bias))))
    m = len(a)
    n = len(b)
    extra_rows = _MULTIPLE if m == 0 else 0  # CUDA takes any positive m
    left = _pad(a, extra_rows, _padding(a.shape[1]))
    right = _pad(b, _padding(n), _padding(b.shape[1]))
    # These are new tensors, so they are aligned to 16 bytes, as cuBLASLt needs.
    a_inverse = a_scale.reciprocal()
    b_inverse = b_scale.reciprocal()
    # Row-major times column-major is the one layout that every GPU takes.
    padded = scaled_mm(left, right.T, a_inverse, b_inverse, bias, dtype)
    return padded[:m, :n].contiguous()


class _Fp8Linear(torch.autograd.Function):
    """Saves the FP8 input and weight for backward, not the originals."""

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
        ctx.save_for_backward(scales.clone(), *x8, *weight8)  # the table of scales may be written before backward
        y = _matmul(as_matrix(x8.data), scales[0], weight8.data, scales[1], x.dtype, bias)
        y = y.view(*x.shape[:-1], len(weight))
        return y.detach()  # autograd would forbid in-place changes to a view

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (dy,) = grads
        scales, *saved = ctx.saved_tensors
        x_scale, weight_scale, dy_scale = scales
        x8 = Quantized(*saved[:4])
        weight8 = Quantized(*saved[4:])
        needs_dx, needs_dw, needs_db = ctx.needs_input_grad[:3]
        dx = dw = db = None
        # The transposes of x and the weight are left unnamed, so that each is freed after its matmul.
        if needs_dw:
            dy8, dy8_transposed = quantize_and_transpose(as_matrix(dy), dy_scale, GRADIENT)
            dw = _matmul(dy8_transposed, dy_scale, transpose(as_matrix(x8.data)), x_scale, dy.dtype)
        else:
            dy8 = quantize(as_matrix(dy), dy_scale, GRADIENT)
        if needs_dx:
            dx = _matmul(dy8.data, dy_scale, transpose(as_matrix(weight8.data)), weight_scale, dy.dtype)
            dx = dx.view(x8.data.shape)
        if needs_db:
            db = as_matrix(dy).sum(0)
        dy8 = dy8._replace(data=dy8.data.view(dy.shape))
        ctx.record(x8, weight8, dy8)
        return dx, dw, db, None, None, None, None
