"""RMSNorm in element-wise PyTorch operations, with the bits of kernels/rms_norm.cu.

`Tensor.sum` is never used: its order varies with shape, threads and instruction set. Inputs are (rows, hidden).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

LANES = 2048
TILE = 32


def row_mean(terms: Tensor) -> Tensor:
    """Overwrites `terms`."""
    hidden = terms.shape[1]
    lanes = terms[:, :LANES]
    for start in range(LANES, hidden, LANES):
        more = terms[:, start : start + LANES]
        lanes[:, : more.shape[1]] += more
    while lanes.shape[1] > 1:
        if lanes.shape[1] % 2:
            lanes = F.pad(lanes, (0, 1))
        lanes = lanes[:, 0::2] + lanes[:, 1::2]
    return (lanes + 0.0) / lanes.new_full((1, 1), hidden)  # the kernel's sums start at +0, so they are never -0


def rstd_of(wide: Tensor, eps: float) -> Tensor:
    # Vector math libraries do not round an fp32 square root correctly; one taken in fp64 always rounds right.
    root = (row_mean(wide * wide) + eps).double().sqrt().float()
    return torch.ones_like(root) / root


def _fold_rows(terms: Tensor) -> Tensor:
    sums = terms.new_zeros(-(-len(terms) // TILE), terms.shape[1])
    for place in range(min(TILE, len(terms))):
        rows = terms[place::TILE]
        sums[: len(rows)] += rows
    return sums


def scale_of(weight: Tensor, unit_offset: bool) -> Tensor:
    return weight.float() + 1.0 if unit_offset else weight.float()


def forward(x: Tensor, weight: Tensor, eps: float, unit_offset: bool, round_first: bool) -> tuple[Tensor, Tensor]:
    wide = x.float()
    rstd = rstd_of(wide, eps)
    normalized = wide * rstd
    if round_first:
        normalized = normalized.to(x.dtype).float()
    return normalized.mul_(scale_of(weight, unit_offset)).to(x.dtype), rstd[:, 0]


def backward(
    dy: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, unit_offset: bool, round_first: bool
) -> tuple[Tensor, Tensor]:
    wide_dy, rstd = dy.float(), rstd[:, None]
    normalized = x.float() * rstd
    dw = _fold_rows(wide_dy * (normalized.to(x.dtype).float() if round_first else normalized))
    while len(dw) > 1:
        dw = _fold_rows(dw)
    scaled = wide_dy * scale_of(weight, unit_offset)
    mean = row_mean(scaled * normalized)
    dx = scaled.sub_(normalized.mul_(mean)).mul_(rstd)
    return dx.to(x.dtype), dw[0].to(weight.dtype)
