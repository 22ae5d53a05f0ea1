"""Batch invariance: a token's result does not depend on the other tokens in its batch.

Our CPU kernels always have it. On a GPU it costs speed, so a forward pass asks for it with `batch_invariant`.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from ctypes import c_int

import torch
from torch import Tensor

from nemo_rl_lite.ops.backends import cuda

SOURCE = "invariant.cu"
_TILE = 64  # as in that file
_is_on: ContextVar[bool] = ContextVar("batch_invariant", default=False)


def is_batch_invariant() -> bool:
    """Returns whether the caller runs inside `batch_invariant`."""
    return _is_on.get()


@contextmanager
def _without_split_k() -> Iterator[None]:
    """Stops cuBLAS from splitting a bf16 sum among thread blocks, as it would for few tokens. Only cuBLASLt obeys."""
    settings = torch.backends.cuda.matmul
    library = torch.backends.cuda.preferred_blas_library()
    before = (settings.allow_bf16_reduced_precision_reduction, settings.allow_bf16_reduced_precision_reduction_split_k)
    torch.backends.cuda.preferred_blas_library("cublaslt")
    settings.allow_bf16_reduced_precision_reduction = (False, False)
    try:
        yield
    finally:
        settings.allow_bf16_reduced_precision_reduction = before
        torch.backends.cuda.preferred_blas_library(library)


@contextmanager
def batch_invariant(device: torch.device) -> Iterator[None]:
    """Makes matmuls and attention batch-invariant inside the block. A later backward pass takes the fastest kernels."""
    previous = _is_on.set(True)
    try:
        with _without_split_k() if device.type == "cuda" else nullcontext():
            yield
    finally:
        _is_on.reset(previous)


def float32_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Computes a @ b on a GPU with our kernel, since cuBLAS has no batch-invariant one for fp32."""
    m, k = a.shape
    n = b.shape[1]
    if len(b) != k or not a.dtype == b.dtype == torch.float32:
        raise ValueError(f"{a.dtype} {tuple(a.shape)} and {b.dtype} {tuple(b.shape)} cannot be multiplied")
    result = a.new_empty(m, n)
    blocks = cuda.ceil_div(m, _TILE) * cuda.ceil_div(n, _TILE)
    cuda.launch(
        SOURCE, "matmul_float32", blocks, a.contiguous(), b.T.contiguous(), result, c_int(m), c_int(n), c_int(k)
    )
    return result
