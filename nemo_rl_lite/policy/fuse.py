"""Puts our CPU kernels into the blocks that are seen to compute what they do. All other blocks stay stock."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl_lite.ops import native
from nemo_rl_lite.ops.elementwise import can_rope, rope, swiglu
from nemo_rl_lite.ops.linear import remade_in_backward
from nemo_rl_lite.policy.patch import replace_forward

_PROJECTIONS = "gate_proj", "up_proj", "down_proj"
_ROPE = "apply_rotary_pos_emb"


def _swiglu_forward(self: Any, x: Tensor) -> Tensor:
    return self.down_proj(remade_in_backward(swiglu, self.gate_proj(x), self.up_proj(x)))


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


@functools.cache
def _with_our_rope(forward: Callable[..., Any]) -> Callable[..., Any] | None:
    """A copy of an attention's forward, in whose globals RoPE is ours. Other models in this process keep theirs."""
    if not isinstance(forward, FunctionType) or _ROPE not in forward.__code__.co_names:
        return None
    stock = forward.__globals__.get(_ROPE)
    q, k, cos, sin = torch.randn(4, 1, 2, 5, 8, generator=torch.Generator().manual_seed(0))
    try:
        expected = stock(q, k, cos[:, 0], sin[:, 0])  # type: ignore[misc]
        if not all(torch.equal(rope(x, cos[:, 0], sin[:, 0]), y) for x, y in zip((q, k), expected, strict=True)):
            return None
    except Exception:  # it takes or returns something else
        return None

    def apply(*arguments: Any, **options: Any) -> Any:
        if len(arguments) == 4 and not options and all(can_rope(x, *arguments[2:]) for x in arguments[:2]):
            return tuple(rope(x, *arguments[2:]) for x in arguments[:2])
        return stock(*arguments, **options)  # type: ignore[misc]

    names = forward.__globals__ | {_ROPE: apply}
    copy = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return functools.update_wrapper(copy, forward)


def fuse_blocks(model: nn.Module) -> str:
    """For a model that computes in float32 on a CPU. Says what was done."""
    if not native.serves(torch.ones(1)):
        return ""
    mlps = list(filter(_is_swiglu, model.modules()))
    attentions = {module: ours for module in model.modules() if (ours := _with_our_rope(type(module).forward))}
    for module, forward in (dict.fromkeys(mlps, _swiglu_forward) | attentions).items():
        replace_forward(module, forward)
    return f"; {len(mlps)} SwiGLU and {len(attentions)} RoPE fused"
