"""What the launches of our CUDA kernels share."""

import torch
from torch import Tensor

from nemo_rl_lite.ops.backends import nvrtc

BLOCK, WARP, VEC = 256, 32, 8  # as in kernels/common.cuh
_MOST_BLOCKS = 4096  # fills any GPU. Each ends in a reduction, so more would only cost time


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def supports(*tensors: Tensor) -> bool:
    """Whether our kernels take these tensors. A traced graph keeps PyTorch's operations, for the compiler to fuse."""
    if torch.compiler.is_compiling():
        return False
    return all(t.is_cuda and t.dtype in (torch.float32, torch.bfloat16) and t.numel() for t in tensors)


def kernel_name(name: str, *dtypes: torch.dtype) -> str:
    return "_".join([name, *(str(one).removeprefix("torch.") for one in dtypes)])


def blocks_for(count: int) -> int:
    """The blocks for a kernel that loops over `count` elements with `for_each_vector`."""
    return min(ceil_div(count, BLOCK * VEC), _MOST_BLOCKS)


def launch(source: str, kernel: str, blocks: int, first: Tensor, *arguments: nvrtc.Argument) -> None:
    """Launches on the first argument's device. Tensors go as bare pointers, so the caller answers for their layout."""
    nvrtc.launcher(source, first.device.index)(kernel, blocks, BLOCK, first, *arguments)
