"""The optimizer's two passes over one tensor: by our kernels, and elsewhere by torch's.

A bf16 weight comes with a remainder: the 16 bits that rounding took off its fp32 value.
"""

from ctypes import c_float, c_longlong, c_void_p

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from nemo_rl_lite.config.schema import AdamWConfig
from nemo_rl_lite.ops.backends import cpu, cuda

SOURCE = "adamw.cu"
RUN = 1 << 16  # values that one of a CPU's threads sums


def join(weight: Tensor, remainder: Tensor) -> Tensor:
    """The fp32 value of a bf16 weight."""
    return weight.float().view(torch.int32).add_(remainder).view(torch.float32)


def split(exact: Tensor, weight: Tensor, remainder: Tensor) -> None:
    """Rounds to the nearest bf16, ties away from zero, so that the remainder always fits 16 signed bits."""
    bits = exact.view(torch.int32)
    rounded = (bits + 0x8000).bitwise_and_(-0x10000)
    weight.copy_(rounded.view(torch.float32))
    remainder.copy_(bits - rounded)


def sum_of_squares(x: Tensor) -> Tensor:
    """In fp64."""
    if cuda.supports(x):
        sums = x.new_empty(cuda.blocks_for(x.numel()), dtype=torch.float64)
        kernel = cuda.kernel_name("sums_of_squares", x.dtype)
        cuda.launch(SOURCE, kernel, len(sums), x.contiguous(), sums, c_longlong(x.numel()))
        return sums.sum()
    x = x.float()
    if not cpu.supports(x):
        return torch.linalg.vector_norm(x, dtype=torch.float64).square()
    sums = x.new_empty(-(-x.numel() // RUN), dtype=torch.float64)
    cpu.call("sums_of_squares", x.numel(), RUN, x.contiguous(), sums)
    return sums.cumsum(0)[-1]  # in order


def _settings(config: AdamWConfig, lr: float, gradient_scale: float, step: int) -> list[float]:
    """What both of our kernels take, in their order."""
    beta1, beta2 = config.betas
    settings = [gradient_scale, 1 - lr * config.weight_decay, 1 - beta1, beta2, 1 - beta2]
    return [*settings, lr / (1 - beta1**step), (1 - beta2**step) ** 0.5, config.eps]


def adamw_step(
    weight: Tensor, gradient: Tensor, state: dict[str, Tensor], config: AdamWConfig, lr: float, gradient_scale: float
) -> Tensor:
    """Updates a weight and its state, whose `step` is on the host. Returns how many weights changed, as stored."""
    if not weight.numel():  # a rank's shard of a small weight
        state["step"] += 1
        return weight.new_zeros((), dtype=torch.int64)
    if weight.is_cuda:
        return _step_on_gpu(weight, gradient, state, _settings(config, lr, gradient_scale, int(state["step"].add_(1))))
    if "remainder" not in state:
        return _step_on_cpu(weight, gradient.float(), state, config, lr, gradient_scale)
    before, exact = weight.clone(), join(weight, state["remainder"])
    _step_on_cpu(exact, gradient.float(), state, config, lr, gradient_scale)
    split(exact, weight, state["remainder"])
    return weight.ne(before).count_nonzero()


def _step_on_gpu(weight: Tensor, gradient: Tensor, state: dict[str, Tensor], settings: list[float]) -> Tensor:
    assert weight.is_contiguous(), "the kernel would pair it with the wrong gradients"
    assert (weight.dtype == torch.bfloat16) == ("remainder" in state)
    gradient = gradient.to(weight.dtype).contiguous()
    changed, count = weight.new_zeros((), dtype=torch.int64), weight.numel()
    tensors = state.get("remainder", c_void_p()), gradient, state["mean"], state["mean_square"], changed
    kernel = cuda.kernel_name("adamw", weight.dtype)
    cuda.launch(SOURCE, kernel, cuda.blocks_for(count), weight, *tensors, c_longlong(count), *map(c_float, settings))
    return changed


def _step_on_cpu(
    weight: Tensor, gradient: Tensor, state: dict[str, Tensor], config: AdamWConfig, lr: float, gradient_scale: float
) -> Tensor:
    tensors = weight, gradient, state["mean"], state["mean_square"]
    if cpu.supports(*tensors) and all(t.is_contiguous() and t.shape == weight.shape for t in tensors):
        changed = torch.zeros((), dtype=torch.int64)
        settings = _settings(config, lr, gradient_scale, int(state["step"].add_(1)))
        cpu.call("adamw", weight.numel(), *tensors, weight.new_tensor(settings), changed)
        return changed
    before = weight.clone()
    adamw(
        params=[weight],
        grads=[gradient if gradient_scale == 1.0 else gradient.mul_(gradient_scale)],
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
