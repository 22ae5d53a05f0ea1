"""The norms of kernels/norm_fp8.cu in PyTorch operations, with the same bits and the results of norm_fp8_cuda.py."""

import torch
from torch import Tensor

from nemo_rl_lite.ops.fp8 import FORWARD, quantize
from nemo_rl_lite.ops.rms_norm import pytorch as rms_norm_torch


def _with_cast(y: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
    data, amax, *counts = quantize(y, scale, FORWARD)
    return y, data, amax, torch.stack(counts)


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, scale: Tensor, unit_offset: bool, round_first: bool
) -> tuple[Tensor, ...]:
    y, rstd = rms_norm_torch.forward(x, weight, eps, unit_offset, round_first)
    return *_with_cast(y, scale), rstd


def normalize(centered: Tensor, rstd: Tensor) -> Tensor:
    """Overwrites `centered`. Where the variance overflows that may too, and inf * 0 is NaN."""
    return centered.mul_(rstd).masked_fill_(rstd == 0, 0.0)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, scale: Tensor) -> tuple[Tensor, ...]:
    wide = x.float()
    mean = rms_norm_torch.row_mean(wide * 2.0**-32) * 2.0**32  # so no sum overflows
    centered = wide - mean
    rstd = rms_norm_torch.rstd_of(centered, eps)
    y = normalize(centered, rstd).mul_(weight.float())
    if bias is not None:
        y += bias.float()
    return *_with_cast(y.to(x.dtype), scale), mean[:, 0], rstd[:, 0]
