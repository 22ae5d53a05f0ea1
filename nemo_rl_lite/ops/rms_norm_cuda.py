"""The launch sequences of kernels/rms_norm.cu. Inputs are contiguous (rows, hidden).

`launch` is an argument so that tests can run the same sequences through a host shim.
"""

from collections.abc import Callable
from ctypes import c_float, c_int, c_longlong

import torch
from torch import Tensor

from nemo_rl_lite.ops.rms_norm_torch import LANES, TILE

SOURCE = "rms_norm.cu"
BLOCK = 256
_VEC = LANES // BLOCK

Launch = Callable[..., None]


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def kernel_name(name: str, x: Tensor) -> str:
    return f"{name}_{str(x.dtype).removeprefix('torch.')}"


def by_row(x: Tensor) -> tuple[int, tuple[c_longlong, c_int, c_int]]:
    """The number of blocks, and the (rows, hidden, row_threads) arguments."""
    rows, hidden = x.shape
    row_threads = min(BLOCK, 1 << (_ceil_div(hidden, _VEC) - 1).bit_length())
    return _ceil_div(rows, BLOCK // row_threads), (c_longlong(rows), c_int(hidden), c_int(row_threads))


def _sum_tiles(launch: Launch, kernel: str, inputs: tuple[Tensor, ...], *flags: c_int) -> Tensor:
    rows, hidden = inputs[0].shape
    sums = inputs[0].new_empty(_ceil_div(rows, TILE), hidden, dtype=torch.float32)
    blocks = _ceil_div(len(sums) * _ceil_div(hidden, _VEC), BLOCK)
    launch(kernel, blocks, BLOCK, *inputs, sums, c_longlong(rows), c_int(hidden), *flags)
    return sums


def forward(
    launch: Launch, x: Tensor, weight: Tensor, eps: float, unit_offset: bool, round_first: bool
) -> tuple[Tensor, Tensor]:
    y, rstd = torch.empty_like(x), x.new_empty(len(x), dtype=torch.float32)
    blocks, shape = by_row(x)
    style = c_float(eps), c_int(unit_offset), c_int(round_first)
    launch(kernel_name("forward", x), blocks, BLOCK, x, weight, y, rstd, *shape, *style)
    return y, rstd


def backward(
    launch: Launch, dy: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, unit_offset: bool, round_first: bool
) -> tuple[Tensor, Tensor]:
    dx = torch.empty_like(x)
    blocks, shape = by_row(x)
    launch(kernel_name("input_grad", x), blocks, BLOCK, dy, x, weight, rstd, dx, *shape, c_int(unit_offset))
    dw = _sum_tiles(launch, kernel_name("weight_grad", x), (dy, x, rstd), c_int(round_first))
    while len(dw) > 1:
        dw = _sum_tiles(launch, "fold_rows", (dw,))
    return dx, dw[0].to(weight.dtype)
