"""The optimizer's two passes over one tensor: by our CPU kernels, and elsewhere by torch's."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from nemo_rl_lite.config.schema import AdamWConfig
from nemo_rl_lite.ops import native

RUN = 1 << 16  # values that one thread sums


def sum_of_squares(x: Tensor) -> Tensor:
    """In fp64."""
    if not x.is_cpu or not native.serves(x := x.float()):
        return torch.linalg.vector_norm(x, dtype=torch.float64).square()
    sums = x.new_empty(-(-x.numel() // RUN), dtype=torch.float64)
    native.call("sums_of_squares", x.numel(), RUN, x.contiguous(), sums)
    return sums.cumsum(0)[-1]  # in order


def adamw_step(
    weight: Tensor, gradient: Tensor, state: dict[str, Tensor], config: AdamWConfig, lr: float, gradient_scale: float
) -> Tensor:
    """All are fp32. Returns how many of the weights changed."""
    (beta1, beta2), tensors = config.betas, (weight, gradient, state["mean"], state["mean_square"])
    if native.serves(*tensors) and all(t.is_contiguous() and t.shape == weight.shape for t in tensors):
        step, changed = int(state["step"].add_(1)), torch.zeros((), dtype=torch.int64)
        settings = [gradient_scale, 1 - lr * config.weight_decay, 1 - beta1, beta2, 1 - beta2]
        settings += [lr / (1 - beta1**step), (1 - beta2**step) ** 0.5, config.eps]
        native.call("adamw", weight.numel(), *tensors, weight.new_tensor(settings), changed)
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
        beta1=beta1,
        beta2=beta2,
        eps=config.eps,
        weight_decay=config.weight_decay,
        amsgrad=False,
        maximize=False,
        fused=True,
    )
    return weight.ne(before).count_nonzero()
