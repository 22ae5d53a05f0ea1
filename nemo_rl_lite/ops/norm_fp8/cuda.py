"""The launch sequences of kernels/norm_fp8.cu. Inputs are contiguous (rows, hidden).

Both return y, its E4M3 data, amax and the workspace, which then holds the saturated and underflowed counts, followed by
the rows' statistics. A `memset`, if given, clears amax and the workspace in place of the fill kernel. Nothing here may
call torch.zeros, which is a memset too.
"""

from ctypes import c_float, c_int, c_void_p

import torch
from torch import Tensor

from nemo_rl_lite.ops.backends.cuda import BLOCK, kernel_name
from nemo_rl_lite.ops.backends.nvrtc import Argument
from nemo_rl_lite.ops.fp8 import FORWARD
from nemo_rl_lite.ops.fp8.cuda import Memset, clear, new_findings
from nemo_rl_lite.ops.rms_norm.cuda import Launch, by_row

SOURCE = "norm_fp8.cu"


def new_outputs(x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape, dtype=FORWARD), *new_findings(x)


def new_statistic(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[:-1], dtype=torch.float32)


def _run(launch: Launch, memset: Memset, kernel: str, x: Tensor, scale: Tensor, *more: Argument) -> tuple[Tensor, ...]:
    y, data, amax, workspace = new_outputs(x)
    clear(launch, memset, amax, workspace)
    blocks, shape = by_row(x)
    launch(kernel_name(kernel, x.dtype), blocks, BLOCK, x, scale, y, data, amax, workspace, *shape, *more)
    return y, data, amax, workspace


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
    rstd, style = new_statistic(x), (c_float(eps), c_int(unit_offset), c_int(round_first))
    return *_run(launch, memset, "rms_norm_fp8", x, scale, weight, rstd, *style), rstd


def layer_norm(
    launch: Launch, memset: Memset, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, scale: Tensor
) -> tuple[Tensor, ...]:
    mean, rstd = new_statistic(x), new_statistic(x)
    arguments = weight, c_void_p() if bias is None else bias, mean, rstd, c_float(eps)
    return *_run(launch, memset, "layer_norm_fp8", x, scale, *arguments), mean, rstd
