"""Builds and launches our CPU and CUDA kernels."""

import functools

import torch


@functools.cache
def kernel_name(name: str, *dtypes: torch.dtype) -> str:
    """Returns the name of a kernel's instance for these dtypes, such as "rope_bfloat16_float32"."""
    suffixes = [str(dtype).removeprefix("torch.") for dtype in dtypes]
    return "_".join([name, *suffixes])
