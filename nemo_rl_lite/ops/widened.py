"""bf16 matrix products for CPUs without bf16 instructions, where torch's own are 10 to 50 times slower than fp32.

The operands are widened, multiplied in fp32 and the result rounded, which is also what tensor cores do.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def needs_widening(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or dtype != torch.bfloat16:
        return False
    return not (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


class _WidenedLinear(torch.autograd.Function):
    """Plain autograd would keep the fp32 copies for backward; this keeps the bf16 originals."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dy = grads[0].reshape(-1, weight.shape[0]).float()
        dx = (dy @ weight.float()).to(x.dtype).view(x.shape)
        dw = (dy.T @ x.reshape(-1, weight.shape[1]).float()).to(weight.dtype) if ctx.needs_input_grad[1] else None
        return dx, dw, dy.sum(0).to(weight.dtype) if ctx.needs_input_grad[2] else None


def widened_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _WidenedLinear.apply(x, weight, bias)
