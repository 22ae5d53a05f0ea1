"""RMSNorm through kernels/rms_norm.cu. Inputs are contiguous (tokens, hidden).

`launch` is an argument so that tests can run the same launches through a host shim.
"""

from collections.abc import Callable
from ctypes import c_float, c_int, c_longlong

import torch
from torch import Tensor

from nemo_rl_lite.ops.backends import kernel_name
from nemo_rl_lite.ops.backends.cuda import BLOCK, VEC, ceil_div
from nemo_rl_lite.ops.rms_norm.pytorch import TILE

SOURCE = "rms_norm.cu"

Launch = Callable[..., None]


def launch_shape(x: Tensor) -> tuple[int, tuple[c_longlong, c_int, c_int]]:
    """Returns a norm kernel's grid size and its size arguments: tokens, hidden, and the threads for each token."""
    tokens, hidden = x.shape
    vectors = ceil_div(hidden, VEC)
    next_power_of_two = 1 << (vectors - 1).bit_length()
    threads_per_token = min(BLOCK, next_power_of_two)
    blocks = ceil_div(tokens, BLOCK // threads_per_token)
    return blocks, (c_longlong(tokens), c_int(hidden), c_int(threads_per_token))


def _sum_tiles(launch: Launch, kernel: str, inputs: tuple[Tensor, ...], *flags: c_int) -> Tensor:
    """Launches a kernel that sums its terms over each tile of TILE rows. Returns fp32 (tiles, hidden)."""
    rows, hidden = inputs[0].shape
    tiles = ceil_div(rows, TILE)
    sums = inputs[0].new_empty(tiles, hidden, dtype=torch.float32)
    blocks = ceil_div(tiles * ceil_div(hidden, VEC), BLOCK)
    launch(kernel, blocks, BLOCK, *inputs, sums, c_longlong(rows), c_int(hidden), *flags)
    return sums


def forward(
    launch: Launch, x: Tensor, weight: Tensor, eps: float, unit_offset: bool, round_first: bool
) -> tuple[Tensor, Tensor]:
    """Returns y and rstd: (tokens, hidden) and (tokens,)."""
    y = torch.empty_like(x)
    rstd = x.new_empty(len(x), dtype=torch.float32)
    blocks, sizes = launch_shape(x)
    options = (c_float(eps), c_int(unit_offset), c_int(round_first))
    launch(kernel_name("forward", x.dtype), blocks, BLOCK, x, weight, y, rstd, *sizes, *options)
    return y, rstd


def backward(
    launch: Launch, dy: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, unit_offset: bool, round_first: bool
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of x and the weight."""
    dx = torch.empty_like(x)
    blocks, sizes = launch_shape(x)
    launch(kernel_name("input_grad", x.dtype), blocks, BLOCK, dy, x, weight, rstd, dx, *sizes, c_int(unit_offset))
    dw = _sum_tiles(launch, kernel_name("weight_grad", x.dtype), (dy, x, rstd), c_int(round_first))
    while len(dw) > 1:
        dw = _sum_tiles(launch, "fold_rows", (dw,))
    return dx, dw[0].to(weight.dtype)
