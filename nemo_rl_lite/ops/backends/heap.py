"""Memory reuse for a CPU worker. A page fault costs more than most of our kernels' work on that page."""

import ctypes
import math
import os
import platform

import numpy as np
import torch
from torch import Tensor

# From malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4

_CACHE_LINE_BYTES = 64
_MIN_ELEMENTS = 1 << 16  # for fewer, going through numpy costs more than it saves


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory for the rest of this process, unless the user has tuned the allocator."""
    has_tunables = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    has_malloc_variables = any(name.startswith("MALLOC_") for name in os.environ)
    if has_tunables or has_malloc_variables or platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Allocates a tensor with plain malloc, aligned to a cache line.

    torch uses posix_memalign, which cannot reuse a freed block of the same size.
    """
    size = math.prod(shape)
    if size < _MIN_ELEMENTS:
        return torch.empty(shape, dtype=dtype)
    memory = np.empty(size + _CACHE_LINE_BYTES // dtype.itemsize, f"i{dtype.itemsize}")  # numpy has no bf16
    padding_bytes = -memory.ctypes.data % _CACHE_LINE_BYTES
    start = padding_bytes // dtype.itemsize
    return torch.from_numpy(memory[start : start + size].reshape(shape)).view(dtype)
