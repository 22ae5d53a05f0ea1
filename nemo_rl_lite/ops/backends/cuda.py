"""Helpers for launching our CUDA kernels."""

import torch
from torch import Tensor

from nemo_rl_lite.ops.backends import nvrtc

# As in kernels/common.cuh.
BLOCK = 256  # threads
WARP = 32  # threads
VEC = 8  # elements that a thread takes at once

_MAX_BLOCKS = 4096  # fills any GPU; each block ends in a reduction, so more would only cost time
_DTYPES = (torch.float32, torch.bfloat16)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def supports(*tensors: Tensor) -> bool:
    """Returns whether our CUDA kernels take these tensors: fp32 or bf16, and not empty."""
    if torch.compiler.is_compiling():  # the compiler can fuse only PyTorch's operations
        return False
    return all(tensor.is_cuda and tensor.dtype in _DTYPES and tensor.numel() for tensor in tensors)


def blocks_for(count: int) -> int:
    """Returns the grid size for a kernel that loops over `count` elements with `for_each_vector`."""
    return min(ceil_div(count, BLOCK * VEC), _MAX_BLOCKS)


def launch(source: str, kernel: str, blocks: int, first: Tensor, *arguments: nvrtc.Argument) -> None:
    """Launches a kernel on the device of `first`. Tensors go as raw pointers: the caller checks their layout."""
    launcher = nvrtc.launcher(source, first.device.index)
    launcher(kernel, blocks, BLOCK, first, *arguments)
