"""The fused FP8 norms through kernels/norm_fp8.cu. Inputs are contiguous (tokens, hidden).

A `memset`, if given, clears amax and the counts instead of the fill kernel. Nothing here may call torch.zeros, which
is a memset too.
"""

from ctypes import c_float, c_int, c_void_p

import torch
from torch import Tensor

from nemo_rl_lite.ops.backends import kernel_name
from nemo_rl_lite.ops.backends.cuda import BLOCK
from nemo_rl_lite.ops.backends.nvrtc import Argument
from nemo_rl_lite.ops.fp8 import FORWARD
from nemo_rl_lite.ops.fp8.cuda import Memset, clear, new_amax_and_counts
from nemo_rl_lite.ops.rms_norm.cuda import Launch, launch_shape

SOURCE = "norm_fp8.cu"


def new_outputs(x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Allocates y, its E4M3 data, amax, and the counts of saturated and underflowed elements."""
    y = x.new_empty(x.shape)
    data = x.new_empty(x.shape, dtype=FORWARD)
    amax, counts = new_amax_and_counts(x)
    return y, data, amax, counts


def new_statistic(x: Tensor) -> Tensor:
    """Allocates one fp32 value for each token, for its mean or its rstd."""
    return x.new_empty(x.shape[:-1], dtype=torch.float32)


def _launch_norm(
    launch: Launch, memset: Memset, kernel: str, x: Tensor, scale: Tensor, *arguments: Argument
) -> tuple[Tensor, ...]:
    """Launches either norm, and returns its `new_outputs`. `arguments` are those that only this norm takes."""
    y, data, amax, counts = new_outputs(x)
    clear(launch, memset, amax, counts)
    blocks, sizes = launch_shape(x)
    launch(kernel_name(kernel, x.dtype), blocks, BLOCK, x, scale, y, data, amax, counts, *sizes, *arguments)
    return y, data, amax, counts


def rms_norm(
    launch: Launch,
    memset: Memset,
    x: Tensor,
    weight: Tensor,
    eps: float,
    scale: Tensor,
    unit_offset: bool,
    round_first: bool,
) -> tuple[Tensor, ...]:
    """Returns y, its E4M3 data, amax, the saturated and underflowed counts, and rstd."""
    rstd = new_statistic(x)
    options = (c_float(eps), c_int(unit_offset), c_int(round_first))
    outputs = _launch_norm(launch, memset, "rms_norm_fp8", x, scale, weight, rstd, *options)
    return *outputs, rstd


def layer_norm(
    launch: Launch, memset: Memset, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, scale: Tensor
) -> tuple[Tensor, ...]:
    """Returns y, its E4M3 data, amax, the saturated and underflowed counts, the mean and rstd."""
    mean = new_statistic(x)
    rstd = new_statistic(x)
    bias_or_null = c_void_p() if bias is None else bias
    outputs = _launch_norm(launch, memset, "layer_norm_fp8", x, scale, weight, bias_or_null, mean, rstd, c_float(eps))
    return *outputs, mean, rstd
