"""A roofline model of an H100. Its times are estimates, and leave out communication and the host."""

import math
from dataclasses import dataclass

PEAK_FLOPS = 989e12  # the data sheet's, in bf16, which MFU is a share of
BYTES_PER_SECOND = 2.7e12
MATMUL_FLOPS = {1: 1300e12, 2: 680e12, 4: 50e12, 8: 50e12}  # by the operands' bytes
FLASH_FLOPS = 300e12
LEAST_SECONDS = 2e-6


@dataclass(frozen=True)
class Cost:
    launches: int = 0
    bytes: int = 0
    flops: float = 0
    seconds: float = 0.0

    def __add__(self, other):
        return Cost(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))


def of_kernel(moved, flops=0, rate=1.0):
    return Cost(1, moved, flops, max(moved / BYTES_PER_SECOND, flops / rate, LEAST_SECONDS))


def size(tensor):
    """Its bytes, with a broadcast dimension counted once."""
    lengths = (length for length, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(lengths) * tensor.element_size()


def of_operator(name, arguments, options, tensors):
    """`tensors` are all that it reads, and then all that it writes."""
    moved = sum(map(size, tensors))
    if name in ("mm", "bmm", "_scaled_mm", "_grouped_mm", "addmm", "addmm_", "baddbmm"):
        a, b = arguments[1:3] if "add" in name else arguments[:2]
        return of_kernel(moved, 2 * a.numel() * b.shape[-1], MATMUL_FLOPS[a.element_size()])
    if name in ("gather", "index_select", "index"):
        return of_kernel(2 * size(tensors[-1]))
    if name == "scatter_":
        return of_kernel(2 * size(arguments[2]))
    if name == "count_nonzero":  # on CUDA a comparison, a cast to int64 and a sum
        return of_kernel(size(arguments[0]) + 18 * arguments[0].numel())
    if name == "linalg_vector_norm" and str(options.get("dtype")) == "torch.float64":  # it casts first
        return of_kernel(size(arguments[0]) + 16 * arguments[0].numel())
    return of_kernel(moved)
