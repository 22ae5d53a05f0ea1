"""A checksum that adds up over the parts of a tensor, so that it survives fusing, sharding and zero padding."""

import torch
from torch import Tensor

MODULUS = 1 << 32


def checksum(tensor: Tensor, dtype: torch.dtype) -> int:
    """Of the tensor's values as `dtype`, in any order. A plain sum of their bits would let small changes cancel."""
    total = tensor.new_zeros((), dtype=torch.int32)
    for chunk in tensor.detach().reshape(-1).split(1 << 22 if tensor.is_cuda else 1 << 18):
        bits = chunk.to(dtype).view(torch.int16).int()
        total += (bits + 0x1E3779B1).mul_(bits).sum(dtype=torch.int32)  # which wraps around
    return int(total) % MODULUS
