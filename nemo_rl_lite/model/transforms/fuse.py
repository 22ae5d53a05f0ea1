"""Puts our element-wise kernels into the blocks that are checked to compute the same. Other blocks stay stock."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh, SiLUActivation

from nemo_rl_lite.model.transforms.patch import replace_forward
from nemo_rl_lite.ops.activation import GELU_TANH, SILU, activate
from nemo_rl_lite.ops.backends import cpu
from nemo_rl_lite.ops.elementwise import can_rope, plain_rope, rope, swiglu
from nemo_rl_lite.ops.linear import recompute_in_backward
from nemo_rl_lite.utils.compat.transformers import rope_function, with_rope_function

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
# The dtype of the queries and keys, and that of cos and sin.
_ROPE_DTYPES = ((torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16), (torch.bfloat16, torch.float32))


def _swiglu_forward(self: Any, x: Tensor) -> Tensor:
    return self.down_proj(recompute_in_backward(swiglu, self.gate_proj(x), self.up_proj(x)))


class _Tracer(torch.fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return module_qualified_name in _PROJECTIONS


def _is_swiglu(module: nn.Module) -> bool:
    """Recognizes SwiGLU by its traced graph, since running it would miss a clamp that only large values reach."""
    if not all(hasattr(module, name) for name in _PROJECTIONS):
        return False
    if len(inspect.signature(module.forward).parameters) > 1:
        return False
    try:
        calls = [node for node in _Tracer().trace(module).nodes if node.op.startswith("call")]
        down = calls[-1]
        (gated,) = down.args
        activation, up = gated.args
        (gate,) = activation.args
        return (
            len(calls) == 5
            and (gate.target, up.target, down.target) == _PROJECTIONS
            and gate.args == up.args
            and activation.target is nn.functional.silu
            and gated.target.__name__ == "mul"
        )
    except Exception:  # it cannot be traced, or its graph has another shape
        return False


def _matches_our_rope(stock: Callable[..., Any], dtype: torch.dtype, angle_dtype: torch.dtype) -> bool:
    """Tells whether a RoPE function equals ours bitwise, on random inputs of these dtypes."""
    noise = torch.randn(4, 1, 2, 5, 8, generator=torch.Generator().manual_seed(0))
    q, k = noise[:2].to(dtype)
    cos, sin = noise[2:, :, 0].to(angle_dtype)
    try:
        pairs = zip((q, k), stock(q, k, cos, sin), strict=True)
        return all(y.dtype == dtype and torch.equal(plain_rope(x, cos, sin), y) for x, y in pairs)
    except Exception:  # it takes or returns something else
        return False


@functools.cache
def _with_our_rope(forward: Callable[..., Any]) -> Callable[..., Any] | None:
    """Returns a copy of an attention's forward that uses our RoPE, or None if it has no RoPE like ours."""
    stock = rope_function(forward)
    if stock is None:
        return None
    matching = {dtypes for dtypes in _ROPE_DTYPES if _matches_our_rope(stock, *dtypes)}
    if not matching:
        return None

    def supports(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
        return can_rope(x, cos, sin) and (x.dtype, cos.dtype) in matching

    def fused_rope(*arguments: Any, **options: Any) -> Any:
        if len(arguments) == 4 and not options:
            q, k, cos, sin = arguments
            if supports(q, cos, sin) and supports(k, cos, sin):
                return rope(q, cos, sin), rope(k, cos, sin)
        return stock(*arguments, **options)

    return with_rope_function(forward, fused_rope)


def _silu_forward(self: Any, x: Tensor) -> Tensor:
    return activate(x, SILU) if cpu.supports(x) else nn.functional.silu(x)


def _gelu_forward(self: Any, x: Tensor) -> Tensor:
    return activate(x, GELU_TANH) if cpu.supports(x) else nn.functional.gelu(x, approximate="tanh")


def patch_activations(model: nn.Module) -> None:
    """Gives SiLU and GELU's tanh form our batch-invariant CPU kernel. It must follow `fuse_blocks`."""
    forwards = {nn.SiLU: _silu_forward, SiLUActivation: _silu_forward, GELUTanh: _gelu_forward}
    for module in model.modules():
        if type(module) in forwards:
            replace_forward(module, forwards[type(module)])


def fuse_blocks(model: nn.Module) -> str:
    """Fuses each SwiGLU and RoPE that matches ours. Returns what to tell the user."""
    mlps = [module for module in model.modules() if _is_swiglu(module)]
    for mlp in mlps:
        replace_forward(mlp, _swiglu_forward)
    ropes = 0
    for module in model.modules():
        forward = _with_our_rope(type(module).forward)
        if forward is not None:
            replace_forward(module, forward)
            ropes += 1
    return f"{len(mlps)} SwiGLU and {ropes} RoPE fused"
