"""RMSNorm through kernels/cpu/rms_norm.cpp. Inputs are contiguous fp32 (rows, hidden), so nothing is rounded first."""

from torch import Tensor

from nemo_rl_lite.ops.backends import cpu, heap
from nemo_rl_lite.ops.rms_norm.pytorch import TILE, scale_of


def forward(x: Tensor, weight: Tensor, eps: float, unit_offset: bool, round_first: bool) -> tuple[Tensor, Tensor]:
    y, rstd = heap.empty(*x.shape), x.new_empty(len(x))
    cpu.call("rms_norm", *x.shape, x, scale_of(weight, unit_offset), float(eps), y, rstd)
    return y, rstd


def backward(
    dy: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, unit_offset: bool, round_first: bool
) -> tuple[Tensor, Tensor]:
    dx, sums = heap.empty(*x.shape), x.new_zeros(-(-len(x) // TILE), x.shape[1])
    cpu.call("rms_norm_backward", *x.shape, dy, x, scale_of(weight, unit_offset), rstd, dx, sums)
    return dx, sums[0].clone()
