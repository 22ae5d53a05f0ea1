"""FP8 casts and transposes through kernels/fp8_cast.cu, and the buffer clearing that the fused norms share.

Matrices are contiguous and not empty. Nothing here may call torch.zeros, which is a memset.
"""

import os
from collections.abc import Callable
from ctypes import c_int, c_void_p

import torch
from torch import Tensor

from nemo_rl_lite.ops.backends import cuda, kernel_name, nvrtc
from nemo_rl_lite.ops.rms_norm.cuda import Launch

SOURCE = "fp8_cast.cu"
_TILE = 128  # the side of the square tile that one block takes

Memset = Callable[[Tensor], None] | None


def forces_memset() -> bool:
    """Returns whether buffers are cleared by memset instead of the fill kernel."""
    return os.environ.get("NEMO_RL_LITE_FORCE_MEMSET") == "1"


def driver(source: str, x: Tensor) -> tuple[Launch, Memset]:
    """Returns the source's launcher on x's device, and its memset if that is forced."""
    launch = nvrtc.launcher(source, x.device.index)
    memset = launch.memset if forces_memset() else None
    return launch, memset


def new_amax_and_counts(x: Tensor) -> tuple[Tensor, Tensor]:
    """Allocates uninitialized buffers for amax, and for the counts of saturated and underflowed elements."""
    return x.new_empty((), dtype=torch.float32), x.new_empty(2, dtype=torch.int64)


def clear(launch: Launch, memset: Memset, amax: Tensor, counts: Tensor) -> None:
    """Zeroes the buffers that a cast accumulates into."""
    if memset is None:
        launch("fill_zeros", 1, cuda.WARP, amax, counts)
    else:
        memset(amax)
        memset(counts)


def _tile_count(matrix: Tensor) -> int:
    rows, columns = matrix.shape
    return cuda.ceil_div(rows, _TILE) * cuda.ceil_div(columns, _TILE)


def cast(x: Tensor, scale: Tensor, dtype: torch.dtype, transposed: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Casts a matrix to FP8. Returns the data, amax and the counts, and fills `transposed` if it is given.

    x: (rows, columns). transposed: (columns, padded rows).
    """
    launch, memset = driver(SOURCE, x)
    data = x.new_empty(x.shape, dtype=dtype)
    amax, counts = new_amax_and_counts(x)
    clear(launch, memset, amax, counts)
    rows, columns = x.shape
    padded_rows = 0 if transposed is None else transposed.shape[1]
    transposed_or_null = c_void_p() if transposed is None else transposed
    kernel = kernel_name("cast", x.dtype, dtype)
    sizes = (c_int(rows), c_int(columns), c_int(padded_rows))
    launch(kernel, _tile_count(x), cuda.BLOCK, x, scale, data, amax, counts, transposed_or_null, *sizes)
    return data, amax, counts


def transpose(data: Tensor, transposed: Tensor) -> None:
    """Writes the transpose of an FP8 matrix. data: (rows, columns). transposed: (columns, padded rows)."""
    rows, columns = data.shape
    sizes = (c_int(rows), c_int(columns), c_int(transposed.shape[1]))
    cuda.launch(SOURCE, "transpose", _tile_count(data), data, transposed, *sizes)
