"""A linear layer with a weight for each group of rows, and the reordering of rows that makes the groups."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl_lite.ops.linear import uses_our_matmul, wide_linear

_ALIGNMENT = 8  # bf16 values; the grouped kernel reads rows at multiples of 16 bytes


def grouped_obstacle(device: torch.device, dtype: torch.dtype, shape: torch.Size) -> str | None:
    """Returns why weights of this shape take one matmul for each group, or None if one kernel does them all."""
    if device.type == "cpu":
        return "a CPU has no faster way"
    if dtype != torch.bfloat16:
        return "torch's grouped matmul takes only bfloat16"
    if shape[1] % _ALIGNMENT or shape[2] % _ALIGNMENT:
        return f"torch's grouped matmul takes only widths that are multiples of {_ALIGNMENT}"
    return None


def _one_by_one(x: Tensor, weight: Tensor, bias: Tensor | None, counts: Tensor) -> Tensor:
    is_ours = uses_our_matmul(x.device, x.dtype)
    biases = [None] * len(weight) if bias is None else bias.unbind()
    outputs = []
    for rows, own_weight, own_bias in zip(x.split(counts.tolist()), weight.unbind(), biases, strict=True):
        linear = wide_linear if is_ours and len(rows) else F.linear  # an empty group still gets its zero gradient
        outputs.append(linear(rows, own_weight, own_bias))
    return torch.cat(outputs)


def grouped_linear(x: Tensor, weight: Tensor, bias: Tensor | None, counts: Tensor) -> Tensor:
    """Applies `weight[i]` and `bias[i]` to the i-th run of rows, which has `counts[i]` of them.

    x: (rows, in_features). weight: (groups, out_features, in_features). bias: (groups, out_features).
    """
    x = x.to(weight.dtype)
    if x.is_meta:  # it has no counts, and is run only to see what is saved for backward
        return F.linear(x, weight[0])
    if grouped_obstacle(x.device, x.dtype, weight.shape) or not len(x):
        return _one_by_one(x, weight, bias, counts)
    matrices = weight.mT
    if matrices.requires_grad:  # on some cards the kernel leaves an empty group's gradient unwritten
        matrices.register_hook(lambda gradient: gradient.where(counts[:, None, None] > 0, 0))
    y = F.grouped_mm(x.contiguous(), matrices, offs=counts.cumsum(0, dtype=torch.int32))
    if bias is None:
        return y
    groups = torch.repeat_interleave(counts, output_size=len(x))
    is_in_group = groups[:, None] == torch.arange(len(counts), device=x.device)
    return torch.addmm(y, is_in_group.to(y.dtype), bias)  # unlike indexing, a matmul adds up gradients in fp32


class _Reorder(torch.autograd.Function):
    """Its backward pass gathers too. Indexing's would scatter, with atomics whose order varies on a GPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies = copies
        return x.index_select(0, order // copies)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (inverse,) = ctx.saved_tensors
        dx = grads[0].index_select(0, inverse)
        if ctx.copies > 1:
            dx = dx.unflatten(0, (len(dx) // ctx.copies, ctx.copies)).sum(1)
        return dx, None, None, None


class Grouping:
    """The order that puts rows of one group together. `groups` is (rows, copies): a row may go to several."""

    def __init__(self, groups: Tensor) -> None:
        self._copies = groups.shape[1]
        self._order = groups.flatten().argsort(stable=True)
        self._inverse = self._order.argsort()

    def sort(self, x: Tensor) -> Tensor:
        """Maps (rows, features) to (rows * copies, features), group by group."""
        return _Reorder.apply(x, self._order, self._inverse, self._copies)

    def unsort(self, y: Tensor) -> Tensor:
        """Maps (rows * copies, features), group by group, to the same in the rows' order."""
        return _Reorder.apply(y, self._inverse, self._order, 1)


def count_groups(groups: Tensor, size: int) -> Tensor:
    """Counts how often each of `size` groups is named. Unlike `bincount`, it does not make the host wait."""
    flat = groups.flatten()
    return flat.new_zeros(size).scatter_add_(0, flat, torch.ones_like(flat))
