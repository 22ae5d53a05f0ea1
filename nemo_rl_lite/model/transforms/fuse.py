"""Puts our SwiGLU and RoPE kernels into the blocks that are seen to compute what they do. Others stay stock."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl_lite.model.transforms.patch import replace_forward
from nemo_rl_lite.ops.elementwise import can_rope, plain_rope, rope, swiglu
from nemo_rl_lite.ops.linear import recompute_in_backward

_PROJECTIONS = "gate_proj", "up_proj", "down_proj"
_ROPE = "apply_rotary_pos_emb"
_ROPE_DTYPES = (torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16), (torch.bfloat16, torch.float32)


def _swiglu_forward(self: Any, x: Tensor) -> Tensor:
    return self.down_proj(recompute_in_backward(swiglu, self.gate_proj(x), self.up_proj(x)))


class _Tracer(torch.fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return module_qualified_name in _PROJECTIONS


def _is_swiglu(module: nn.Module) -> bool:
    """By its traced graph, since running it would miss a clamp that only large values reach."""
    if not all(hasattr(module, name) for name in _PROJECTIONS) or len(inspect.signature(module.forward).parameters) > 1:
        return False
    try:
        nodes = [node for node in _Tracer().trace(module).nodes if node.op.startswith("call")]
        (down,) = (output := nodes[-1]).args
        activated, up = down.args
        (gate,) = activated.args
        wiring = (gate.target, up.target, output.target), gate.args == up.args, down.target.__name__
        return len(nodes) == 5 and activated.target is nn.functional.silu and wiring == (_PROJECTIONS, True, "mul")
    except Exception:  # it cannot be traced, or has another shape
        return False


def _is_our_rope(stock: Any, dtype: torch.dtype, angle_dtype: torch.dtype) -> bool:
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
    """A copy of an attention's forward, in whose globals RoPE is ours. Other models in this process keep theirs."""
    if not isinstance(forward, FunctionType) or _ROPE not in forward.__code__.co_names:
        return None
    stock: Any = forward.__globals__.get(_ROPE)
    matching = {dtypes for dtypes in _ROPE_DTYPES if _is_our_rope(stock, *dtypes)}
    if not matching:
        return None

    def fits(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
        return can_rope(x, cos, sin) and (x.dtype, cos.dtype) in matching

    def apply(*arguments: Any, **options: Any) -> Any:
        if len(arguments) == 4 and not options and all(fits(x, *arguments[2:]) for x in arguments[:2]):
            return tuple(rope(x, *arguments[2:]) for x in arguments[:2])
        return stock(*arguments, **options)

    names = forward.__globals__ | {_ROPE: apply}
    copy = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return functools.update_wrapper(copy, forward)


def fuse_blocks(model: nn.Module) -> str:
    """Says what was done."""
    mlps = list(filter(_is_swiglu, model.modules()))
    attentions = {module: ours for module in model.modules() if (ours := _with_our_rope(type(module).forward))}
    for module, forward in (dict.fromkeys(mlps, _swiglu_forward) | attentions).items():
        replace_forward(module, forward)
    return f"{len(mlps)} SwiGLU and {len(attentions)} RoPE fused"
