"""RMSNorm through kernels/cpu/rms_norm.cpp. Inputs are contiguous (tokens, hidden)."""

import math

import torch
from torch import Tensor

from nemo_rl_lite.ops.backends import cpu, heap, kernel_name
from nemo_rl_lite.ops.rms_norm.pytorch import TILE, scale_of


def forward(x: Tensor, weight: Tensor, eps: float, unit_offset: bool, round_first: bool) -> tuple[Tensor, Tensor]:
    """Returns y and rstd: (tokens, hidden) and (tokens,)."""
    tokens, hidden = x.shape
    y = heap.empty(tokens, hidden, dtype=x.dtype)
    rstd = x.new_empty(tokens, dtype=torch.float32)
    scale = scale_of(weight, unit_offset)
    cpu.call(kernel_name("rms_norm", x.dtype), tokens, hidden, x, scale, float(eps), round_first, y, rstd)
    return y, rstd


def backward(
    dy: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, unit_offset: bool, round_first: bool
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of x and the weight."""
    tokens, hidden = x.shape
    dx = heap.empty(tokens, hidden, dtype=x.dtype)
    tile_sums = x.new_zeros(math.ceil(tokens / TILE), hidden, dtype=torch.float32)
    scale = scale_of(weight, unit_offset)
    cpu.call(kernel_name("rms_norm_backward", x.dtype), tokens, hidden, dy, x, scale, rstd, round_first, dx, tile_sums)
    dw = tile_sums[0].to(weight.dtype, copy=True)  # the kernel adds the other tiles to the first
    return dx, dw
