"""Memory for a CPU worker. Faulting a fresh page in costs more than most of our kernels' work on it."""

import ctypes
import math
import os
import platform

import numpy as np
import torch
from torch import Tensor

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # from malloc.h
_LINE = 64  # bytes
_SMALL = 1 << 16  # values, which are not worth the detour


def keep_freed_memory() -> None:
    """For the rest of this process, unless the user has tuned the allocator."""
    tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(n.startswith("MALLOC_") for n in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        ctypes.CDLL(None).mallopt(_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 2**31 - 1)


def empty(*shape: int) -> Tensor:
    """An fp32 tensor from plain malloc. torch uses posix_memalign, which cannot refill a hole of the size it left."""
    if (size := math.prod(shape)) < _SMALL:
        return torch.empty(shape, dtype=torch.float32)
    memory = np.empty(size + _LINE // 4, np.float32)
    start = -memory.ctypes.data % _LINE // 4
    return torch.from_numpy(memory[start : start + size].reshape(shape))
