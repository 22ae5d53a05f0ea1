"""The launch sequences of kernels/fp8_cast.cu, and the clearing of buffers that it shares with the fused norms.

Matrices are contiguous and not empty. Nothing here may call torch.zeros, which is a memset.
"""

import os
from collections.abc import Callable
from ctypes import c_int, c_void_p

import torch
from torch import Tensor

from nemo_rl_lite.ops.backends import cuda, nvrtc
from nemo_rl_lite.ops.rms_norm.cuda import Launch

SOURCE = "fp8_cast.cu"
_TILE = 128

Memset = Callable[[Tensor], None] | None


def forces_memset() -> bool:
    """Whether buffers are cleared by memset and not by the fill kernel."""
    return os.environ.get("NEMO_RL_LITE_FORCE_MEMSET") == "1"


def driver(source: str, x: Tensor) -> tuple[Launch, Memset]:
    launch = nvrtc.launcher(source, x.device.index)
    return launch, launch.memset if forces_memset() else None


def new_findings(x: Tensor) -> tuple[Tensor, Tensor]:
    """Unset buffers for amax, and for the counts of saturated and underflowed elements."""
    return x.new_empty((), dtype=torch.float32), x.new_empty(2, dtype=torch.int64)


def clear(launch: Launch, memset: Memset, amax: Tensor, counts: Tensor) -> None:
    if memset is None:
        launch("fill_zeros", 1, cuda.WARP, amax, counts)
    else:
        memset(amax)
        memset(counts)


def _tiles(matrix: Tensor) -> int:
    return cuda.ceil_div(len(matrix), _TILE) * cuda.ceil_div(matrix.shape[1], _TILE)


def cast(x: Tensor, scale: Tensor, dtype: torch.dtype, transposed: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the FP8 data, amax and the counts. It also fills `transposed`, whose rows may be padded."""
    launch, memset = driver(SOURCE, x)
    data = x.new_empty(x.shape, dtype=dtype)
    amax, counts = new_findings(x)
    clear(launch, memset, amax, counts)
    outputs = data, amax, counts, c_void_p() if transposed is None else transposed
    shape = *x.shape, 0 if transposed is None else transposed.shape[1]
    launch(cuda.kernel_name("cast", x.dtype, dtype), _tiles(x), cuda.BLOCK, x, scale, *outputs, *map(c_int, shape))
    return data, amax, counts


def transpose(data: Tensor, transposed: Tensor) -> None:
    cuda.launch(SOURCE, "transpose", _tiles(data), data, transposed, *map(c_int, (*data.shape, transposed.shape[1])))
