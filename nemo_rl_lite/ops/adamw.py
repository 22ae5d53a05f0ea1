"""AdamW's update and the gradient norm's sum of squares for one tensor, by our kernels or else by torch's.

A bf16 weight comes with a remainder: the 16 bits that rounding took off its fp32 value.
"""

import math
from ctypes import c_float, c_longlong, c_void_p
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from nemo_rl_lite.config.schema import AdamWConfig
from nemo_rl_lite.ops.backends import cpu, cuda, kernel_name

SOURCE = "adamw.cu"
_CPU_SUM_CHUNK = 1 << 16  # elements in one partial sum


def join(weight: Tensor, remainder: Tensor) -> Tensor:
    """Returns the fp32 value of a bf16 weight and its remainder."""
    bits = weight.float().view(torch.int32)
    bits.add_(remainder)
    return bits.view(torch.float32)


def split(exact: Tensor, weight: Tensor, remainder: Tensor) -> None:
    """Stores the fp32 tensor `exact` as the nearest bf16 `weight` and a `remainder`.

    Ties round away from zero, so that the remainder always fits 16 signed bits.
    """
    bits = exact.view(torch.int32)
    rounded = bits + 0x8000
    rounded.bitwise_and_(-0x10000)
    weight.copy_(rounded.view(torch.float32))
    remainder.copy_(bits - rounded)


def sum_of_squares(x: Tensor) -> Tensor:
    """Returns the sum of x's squares, as an fp64 scalar."""
    count = x.numel()
    if cuda.supports(x):
        blocks = cuda.blocks_for(count)
        sums = x.new_empty(blocks, dtype=torch.float64)
        kernel = kernel_name("sums_of_squares", x.dtype)
        cuda.launch(SOURCE, kernel, blocks, x.contiguous(), sums, c_longlong(count))
        return sums.sum()
    if not cpu.supports(x):
        return torch.linalg.vector_norm(x.float(), dtype=torch.float64).square()
    sums = x.new_empty(math.ceil(count / _CPU_SUM_CHUNK), dtype=torch.float64)
    cpu.call(kernel_name("sums_of_squares", x.dtype), count, _CPU_SUM_CHUNK, x.contiguous(), sums)
    return sums.cumsum(0)[-1]  # unlike `sum`, it adds in a fixed order


class _Settings(NamedTuple):
    """The scalars of one update, in the order that the CPU and CUDA kernels take them."""

    gradient_scale: float
    decay_factor: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    step_size: float
    bias_correction2_sqrt: float
    eps: float


def _begin_step(state: dict[str, Tensor], config: AdamWConfig, lr: float, gradient_scale: float) -> _Settings:
    """Increments the step count, and returns that step's settings."""
    state["step"].add_(1)
    step = int(state["step"])
    beta1, beta2 = config.betas
    return _Settings(
        gradient_scale=gradient_scale,
        decay_factor=1 - lr * config.weight_decay,
        one_minus_beta1=1 - beta1,
        beta2=beta2,
        one_minus_beta2=1 - beta2,
        step_size=lr / (1 - beta1**step),
        bias_correction2_sqrt=(1 - beta2**step) ** 0.5,
        eps=config.eps,
    )


def adamw_step(
    weight: Tensor, gradient: Tensor, state: dict[str, Tensor], config: AdamWConfig, lr: float, gradient_scale: float
) -> Tensor:
    """Updates a weight and its state in place. Returns how many of the weight's stored elements changed.

    `state` holds `mean`, `mean_square`, a bf16 weight's `remainder`, and `step`, which is on the host.
    """
    if weight.numel() == 0:  # a rank's shard of a small weight
        state["step"] += 1
        return weight.new_zeros((), dtype=torch.int64)
    if weight.is_cuda:
        settings = _begin_step(state, config, lr, gradient_scale)
        return _step_on_gpu(weight, gradient, state, settings)
    if _cpu_kernel_takes(weight, gradient, state):
        settings = _begin_step(state, config, lr, gradient_scale)
        return _step_on_cpu(weight, gradient, state, settings)
    if "remainder" not in state:
        return _step_in_torch(weight, gradient.float(), state, config, lr, gradient_scale)
    before = weight.clone()
    exact = join(weight, state["remainder"])
    _step_in_torch(exact, gradient.float(), state, config, lr, gradient_scale)
    split(exact, weight, state["remainder"])
    return weight.ne(before).count_nonzero()


def _step_on_gpu(weight: Tensor, gradient: Tensor, state: dict[str, Tensor], settings: _Settings) -> Tensor:
    assert weight.is_contiguous(), "the kernel would pair it with the wrong gradients"
    assert (weight.dtype == torch.bfloat16) == ("remainder" in state)
    gradient = gradient.to(weight.dtype).contiguous()
    changed = weight.new_zeros((), dtype=torch.int64)
    cuda.launch(
        SOURCE,
        kernel_name("adamw", weight.dtype),
        cuda.blocks_for(weight.numel()),
        weight,
        state.get("remainder", c_void_p()),
        gradient,
        state["mean"],
        state["mean_square"],
        changed,
        c_longlong(weight.numel()),
        *map(c_float, settings),
    )
    return changed


def _cpu_kernel_takes(weight: Tensor, gradient: Tensor, state: dict[str, Tensor]) -> bool:
    tensors = [weight, gradient, *(tensor for name, tensor in state.items() if name != "step")]
    same_layout = all(tensor.is_contiguous() and tensor.shape == weight.shape for tensor in tensors)
    return cpu.supports(weight) and same_layout


def _step_on_cpu(weight: Tensor, gradient: Tensor, state: dict[str, Tensor], settings: _Settings) -> Tensor:
    assert (weight.dtype == torch.bfloat16) == ("remainder" in state)
    changed = torch.zeros((), dtype=torch.int64)
    cpu.call(
        kernel_name("adamw", weight.dtype),
        weight.numel(),
        weight,
        state.get("remainder"),
        gradient.to(weight.dtype),
        state["mean"],
        state["mean_square"],
        torch.tensor(settings, dtype=torch.float32),
        changed,
    )
    return changed


def _step_in_torch(
    weight: Tensor, gradient: Tensor, state: dict[str, Tensor], config: AdamWConfig, lr: float, gradient_scale: float
) -> Tensor:
    before = weight.clone()
    if gradient_scale != 1.0:
        gradient.mul_(gradient_scale)
    adamw(
        params=[weight],
        grads=[gradient],
        exp_avgs=[state["mean"]],
        exp_avg_sqs=[state["mean_square"]],
        max_exp_avg_sqs=[],
        state_steps=[state["step"]],
        lr=lr,
        beta1=config.betas[0],
        beta2=config.betas[1],
        eps=config.eps,
        weight_decay=config.weight_decay,
        amsgrad=False,
        maximize=False,
        fused=True,
    )
    return weight.ne(before).count_nonzero()
