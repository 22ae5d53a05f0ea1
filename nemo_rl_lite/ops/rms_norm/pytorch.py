"""RMSNorm in element-wise PyTorch operations, bitwise equal to kernels/rms_norm.cu. Inputs are (tokens, hidden).

`Tensor.sum` is never used: its order varies with the shape, the thread count and the instruction set.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

LANES = 2048  # partial sums over the hidden dimension
TILE = 32  # tokens in one partial sum of the weight's gradient


def mean_over_hidden(terms: Tensor) -> Tensor:
    """Averages (tokens, hidden) to (tokens, 1) in the kernels' order, and overwrites `terms`.

    Element i is added to lane i % LANES. Then the lanes are summed pairwise.
    """
    hidden = terms.shape[1]
    lanes = terms[:, :LANES]
    for start in range(LANES, hidden, LANES):
        chunk = terms[:, start : start + LANES]
        lanes[:, : chunk.shape[1]] += chunk
    while lanes.shape[1] > 1:
        if lanes.shape[1] % 2:
            lanes = F.pad(lanes, (0, 1))
        lanes = lanes[:, 0::2] + lanes[:, 1::2]
    total = lanes + 0.0  # the kernel's sums start at +0, so they are never -0
    return total / lanes.new_full((1, 1), hidden)


def rstd_of(x: Tensor, eps: float) -> Tensor:
    """Computes 1 / sqrt(mean(x^2) + eps). x: fp32 (tokens, hidden). Returns (tokens, 1)."""
    mean_square = mean_over_hidden(x * x)
    # Vector math libraries do not round an fp32 square root correctly. One taken in fp64 always rounds correctly.
    rms = (mean_square + eps).double().sqrt().float()
    return torch.ones_like(rms) / rms


def _sum_tiles(terms: Tensor) -> Tensor:
    """Sums each tile of TILE rows, in order. Returns (tiles, hidden)."""
    rows, hidden = terms.shape
    sums = terms.new_zeros(math.ceil(rows / TILE), hidden)
    for offset in range(min(TILE, rows)):
        addends = terms[offset::TILE]
        sums[: len(addends)] += addends
    return sums


def scale_of(weight: Tensor, unit_offset: bool) -> Tensor:
    """Returns the fp32 factor for the normalized input: the weight, or 1 + weight."""
    return weight.float() + 1.0 if unit_offset else weight.float()


def _rounded(normalized: Tensor, dtype: torch.dtype, round_first: bool) -> Tensor:
    """Returns the normalized input as the weight multiplies it: with `round_first`, rounded to `dtype`."""
    return normalized.to(dtype).float() if round_first else normalized


def forward(x: Tensor, weight: Tensor, eps: float, unit_offset: bool, round_first: bool) -> tuple[Tensor, Tensor]:
    """Returns y and rstd: (tokens, hidden) and (tokens,)."""
    x_fp32 = x.float()
    rstd = rstd_of(x_fp32, eps)
    y = _rounded(x_fp32 * rstd, x.dtype, round_first)
    y.mul_(scale_of(weight, unit_offset))
    return y.to(x.dtype), rstd[:, 0]


def backward(
    dy: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, unit_offset: bool, round_first: bool
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of x and the weight."""
    dy = dy.float()
    rstd = rstd[:, None]
    normalized = x.float() * rstd

    dw = _sum_tiles(dy * _rounded(normalized, x.dtype, round_first))
    while len(dw) > 1:
        dw = _sum_tiles(dw)

    # With n = x * rstd and g = dy * scale: dx = (g - n * mean(g * n)) * rstd. In place, to save memory.
    dx = dy * scale_of(weight, unit_offset)
    mean = mean_over_hidden(dx * normalized)
    normalized.mul_(mean)
    dx.sub_(normalized).mul_(rstd)
    return dx.to(x.dtype), dw[0].to(weight.dtype)
