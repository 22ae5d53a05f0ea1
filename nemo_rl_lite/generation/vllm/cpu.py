"""Replaces the slowest parts of vLLM on a CPU. This runs inside each vLLM worker."""

from typing import Any

import torch
from torch import Tensor

from nemo_rl_lite.ops.backends.heap import keep_freed_memory
from nemo_rl_lite.ops.linear import uses_our_matmul, wide_linear
from nemo_rl_lite.ops.sampling import draw_tokens
from nemo_rl_lite.utils.compat import vllm as vllm_compat


def _draw(logprobs: Tensor, generators: dict[int, torch.Generator]) -> Tensor:
    """Samples from one random number for each request. vLLM would draw two for every token of the vocabulary."""
    uniforms = [torch.rand((), dtype=torch.float64, generator=generators[row]).item() for row in range(len(logprobs))]
    return draw_tokens(logprobs, uniforms)[:, 0]


def speed_up(worker: Any) -> None:
    """Gives a worker our matmul, sampling and allocator settings, and turns off compilation.

    A refit restores vLLM's linears, so this follows each one.
    """
    transfer = vllm_compat.transfer_engine_of(worker)
    if uses_our_matmul(transfer.device, transfer.model_config.dtype):
        vllm_compat.set_cpu_linears(transfer.model, wide_linear)
    vllm_compat.set_token_drawing(worker, _draw)
    keep_freed_memory()
    torch.compiler.set_stance("force_eager")  # vLLM would compile one small function, which never pays on a CPU
