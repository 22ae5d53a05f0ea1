"""A checksum that adds up over the parts of a tensor, so that it survives fusing, sharding and zero padding."""

import torch
from torch import Tensor

MODULUS = 1 << 32
_CPU_CHUNK_ELEMENTS = 1 << 18
_GPU_CHUNK_ELEMENTS = 1 << 22


def checksum(tensor: Tensor, dtype: torch.dtype) -> int:
    """Returns a checksum of the tensor's values, cast to `dtype`. Their order does not matter."""
    chunk_elements = _GPU_CHUNK_ELEMENTS if tensor.is_cuda else _CPU_CHUNK_ELEMENTS
    total = tensor.new_zeros((), dtype=torch.int32)
    for chunk in tensor.detach().reshape(-1).split(chunk_elements):
        total += _sum_of_hashes(chunk, dtype)
    return int(total) % MODULUS


def _sum_of_hashes(chunk: Tensor, dtype: torch.dtype) -> Tensor:
    bits = chunk.to(dtype).view(torch.int16).int()
    hashes = (bits + 0x1E3779B1).mul_(bits)  # in a plain sum of the bits, small changes could cancel
    return hashes.sum(dtype=torch.int32)  # wraps around at MODULUS
