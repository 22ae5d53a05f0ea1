"""The fused FP8 norms in PyTorch operations. They return what cuda.py's do, bitwise. Inputs are (tokens, hidden)."""

import torch
from torch import Tensor

from nemo_rl_lite.ops.fp8 import FORWARD, quantize
from nemo_rl_lite.ops.rms_norm import pytorch as rms_norm_torch


def _cast(y: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns y's E4M3 data, its amax, and the saturated and underflowed counts in one tensor."""
    quantized = quantize(y, scale, FORWARD)
    counts = torch.stack([quantized.saturated, quantized.underflowed])
    return quantized.data, quantized.amax, counts


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, scale: Tensor, unit_offset: bool, round_first: bool
) -> tuple[Tensor, ...]:
    """Returns y, its E4M3 data, amax, the saturated and underflowed counts, and rstd."""
    y, rstd = rms_norm_torch.forward(x, weight, eps, unit_offset, round_first)
    data, amax, counts = _cast(y, scale)
    return y, data, amax, counts, rstd


def normalize(centered: Tensor, rstd: Tensor) -> Tensor:
    """Multiplies `centered` by rstd in place, and returns it."""
    centered.mul_(rstd)
    # rstd is 0 where the variance overflows. There x - mean may overflow too, and inf * 0 is NaN.
    return centered.masked_fill_(rstd == 0, 0.0)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, scale: Tensor) -> tuple[Tensor, ...]:
    """Returns y, its E4M3 data, amax, the saturated and underflowed counts, the mean and rstd."""
    x_fp32 = x.float()
    mean = rms_norm_torch.mean_over_hidden(x_fp32 * 2.0**-32) * 2.0**32  # scaled down, so that no sum overflows
    centered = x_fp32 - mean
    rstd = rms_norm_torch.rstd_of(centered, eps)
    y = normalize(centered, rstd)
    y.mul_(weight.float())
    if bias is not None:
        y += bias.float()
    y = y.to(x.dtype)
    data, amax, counts = _cast(y, scale)
    return y, data, amax, counts, mean[:, 0], rstd[:, 0]
