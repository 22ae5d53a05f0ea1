"""The launch sequences of kernels/rms_norm.cu. Inputs are contiguous (rows, hidden).

`launch` is an argument so that tests can run the same sequences through a host shim.
"""

from collections.abc import Callable
from ctypes import c_float, c_int, c_longlong

import torch
from torch import Tensor

from nemo_rl_lite.ops.backends.cuda import BLOCK, VEC, ceil_div, kernel_name
from nemo_rl_lite.ops.rms_norm.pytorch import TILE

SOURCE = "rms_norm.cu"

Launch = Callable[..., None]


def by_row(x: Tensor) -> tuple[int, tuple[c_longlong, c_int, c_int]]:
    """The number of blocks, and the (rows, hidden, row_threads) arguments."""
    rows, hidden = x.shape
    row_threads = min(BLOCK, 1 << (ceil_div(hidden, VEC) - 1).bit_length())
    return ceil_div(rows, BLOCK // row_threads), (c_longlong(rows), c_int(hidden), c_int(row_threads))


def _sum_tiles(launch: Launch, kernel: str, inputs: tuple[Tensor, ...], *flags: c_int) -> Tensor:
    rows, hidden = inputs[0].shape
    sums = inputs[0].new_empty(ceil_div(rows, TILE), hidden, dtype=torch.float32)
    blocks = ceil_div(len(sums) * ceil_div(hidden, VEC), BLOCK)
    launch(kernel, blocks, BLOCK, *inputs, sums, c_longlong(rows), c_int(hidden), *flags)
    return sums


def forward(
    launch: Launch, x: Tensor, weight: Tensor, eps: float, unit_offset: bool, round_first: bool
) -> tuple[Tensor, Tensor]:
    y, rstd = torch.empty_like(x), x.new_empty(len(x), dtype=torch.float32)
    blocks, shape = by_row(x)
    style = c_float(eps), c_int(unit_offset), c_int(round_first)
    launch(kernel_name("forward", x.dtype), blocks, BLOCK, x, weight, y, rstd, *shape, *style)
    return y, rstd


def backward(
    launch: Launch, dy: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, unit_offset: bool, round_first: bool
) -> tuple[Tensor, Tensor]:
    dx = torch.empty_like(x)
    blocks, shape = by_row(x)
    launch(kernel_name("input_grad", x.dtype), blocks, BLOCK, dy, x, weight, rstd, dx, *shape, c_int(unit_offset))
    dw = _sum_tiles(launch, kernel_name("weight_grad", x.dtype), (dy, x, rstd), c_int(round_first))
    while len(dw) > 1:
        dw = _sum_tiles(launch, "fold_rows", (dw,))
    return dx, dw[0].to(weight.dtype)
