"""Recognizes linear layers, and gives them our matmul."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from nemo_rl_lite.model.transforms.patch import replace_forward
from nemo_rl_lite.ops.linear import uses_our_matmul, wide_linear


@torch.no_grad()
def is_plain_linear(module: nn.Module) -> bool:
    """Tells whether a module computes just `x @ weight.T + bias`, as Falcon's linear does and a MoE router does not."""
    if type(module) in (nn.Linear, Conv1D) or type(module).forward is _wide_forward:
        return True
    if not isinstance(module, nn.Linear):
        return False
    generator = torch.Generator().manual_seed(0)  # its own weights may be empty
    weights = {name: torch.randn(p.shape, generator=generator) for name, p in module.named_parameters()}
    x = torch.linspace(-1, 1, module.in_features)[None] / module.in_features
    try:
        expected = nn.functional.linear(x, weights["weight"], weights.get("bias"))
        torch.testing.assert_close(torch.func.functional_call(module, weights, (x,)), expected)
    except Exception:  # it takes or returns something else
        return False
    return True


def matrix_of(linear: Any) -> Tensor:
    """Returns the weight as (outputs, inputs)."""
    return linear.weight.T if isinstance(linear, Conv1D) else linear.weight


def _wide_forward(self: Any, x: Tensor) -> Tensor:
    return wide_linear(x, matrix_of(self), self.bias)


def patch_linears(
    model: nn.Module, device: torch.device, dtype: torch.dtype, compiled: bool = False, invariant: bool = False
) -> None:
    """Patches a model's linears where `uses_our_matmul` says so."""
    if not uses_our_matmul(device, dtype, compiled, invariant):
        return
    for module in filter(is_plain_linear, model.modules()):
        replace_forward(module, _wide_forward)
