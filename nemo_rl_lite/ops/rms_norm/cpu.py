"""RMSNorm through kernels/cpu/rms_norm.cpp. Inputs are contiguous fp32 (tokens, hidden), so `round_first` is moot."""

import math

from torch import Tensor

from nemo_rl_lite.ops.backends import cpu, heap
from nemo_rl_lite.ops.rms_norm.pytorch import TILE, scale_of


def forward(x: Tensor, weight: Tensor, eps: float, unit_offset: bool, round_first: bool) -> tuple[Tensor, Tensor]:
    """Returns y and rstd: (tokens, hidden) and (tokens,)."""
    tokens, hidden = x.shape
    y = heap.empty(tokens, hidden)
    rstd = x.new_empty(tokens)
    cpu.call("rms_norm", tokens, hidden, x, scale_of(weight, unit_offset), float(eps), y, rstd)
    return y, rstd


def backward(
    dy: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, unit_offset: bool, round_first: bool
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of x and the weight."""
    tokens, hidden = x.shape
    dx = heap.empty(tokens, hidden)
    tile_sums = x.new_zeros(math.ceil(tokens / TILE), hidden)
    cpu.call("rms_norm_backward", tokens, hidden, dy, x, scale_of(weight, unit_offset), rstd, dx, tile_sums)
    dw = tile_sums[0].clone()  # the kernel adds the other tiles to the first
    return dx, dw
