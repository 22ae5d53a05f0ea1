"""Replaces each RMSNorm with our deterministic operator."""

import functools
import inspect
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl_lite.model.transforms.patch import replace_forward
from nemo_rl_lite.ops.elementwise import swiglu
from nemo_rl_lite.ops.linear import recompute_in_backward
from nemo_rl_lite.ops.rms_norm import rms_norm

_NORM_STYLES = (
    {"unit_offset": False, "round_first": True},  # Llama
    {"unit_offset": False, "round_first": False},  # OLMo 2, torch
    {"unit_offset": True, "round_first": False},  # Gemma
)


def _norm_forward(self: Any, x: Tensor) -> Tensor:
    return recompute_in_backward(functools.partial(rms_norm, **self.rms_norm_options), x, self.weight.to(x.dtype))


def _gated_norm_forward(self: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
    """Gated DeltaNet's norm. The stock one saves several copies of its inputs in fp32."""
    normalized = rms_norm(hidden_states, self.weight.to(hidden_states.dtype), **self.gated_norm_options)
    return nn.functional.silu(gate) * normalized if torch.compiler.is_compiling() else swiglu(gate, normalized)


def _is_gated(norm: nn.Module) -> bool:
    return list(inspect.signature(norm.forward).parameters) == ["hidden_states", "gate"]


@torch.no_grad()
def _norm_options(norm: nn.Module) -> dict[str, Any] | None:
    """Finds what a norm computes by running it in bf16, where the styles differ. Returns None for another kind."""
    parameters = dict(norm.named_parameters())
    eps = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    has_known_inputs = _is_gated(norm) or len(inspect.signature(norm.forward).parameters) == 1
    if list(parameters) != ["weight"] or parameters["weight"].dim() != 1 or not eps or not has_known_inputs:
        return None
    noise = torch.randn(65, len(parameters["weight"]), generator=torch.Generator().manual_seed(0))
    weight = noise[0].bfloat16()
    x = (noise[1:] * torch.logspace(-4, 1, 64)[:, None]).bfloat16()  # the small inputs show where eps goes
    gate = x.flip(0, 1)
    try:
        stock = torch.func.functional_call(norm, {"weight": weight}, (x, gate) if _is_gated(norm) else (x,))
    except (RuntimeError, ValueError, IndexError):  # it wants an input of another shape
        return None
    for style in _NORM_STYLES:
        ours = rms_norm(x, weight, eps, **style)
        if _is_gated(norm):
            ours = (nn.functional.silu(gate.float()) * ours).bfloat16()
        # Another summation order moves a rare element by one rounding; another style moves a quarter of them.
        if (stock.dtype, stock.shape) == (ours.dtype, ours.shape) and (stock == ours).float().mean() > 0.99:
            return {"eps": float(eps), **style}
    return None


def _kind(norm: nn.Module) -> object:
    """Returns what decides a norm's options, so that they are found once for all that are alike."""
    settings = tuple((name, value) for name, value in vars(norm).items() if isinstance(value, int | float | str | None))
    return type(norm), settings, tuple((name, weight.shape) for name, weight in norm.named_parameters())


def patch_norms(model: nn.Module) -> str:
    """Patches each RMSNorm whose style we have. Returns what to tell the user."""
    patched = 0
    kept: Counter[str] = Counter()
    found: dict[object, dict[str, Any] | None] = {}
    for module in model.modules():
        name = type(module).__name__
        is_leaf = next(module.children(), None) is None
        if "Norm" not in name or not is_leaf:
            continue
        kind = _kind(module)
        if kind not in found:
            found[kind] = _norm_options(module)
        options = found[kind]
        if not options:
            kept[name] += 1
            continue
        if _is_gated(module):
            vars(module)["gated_norm_options"] = options  # under another name, since FP8 fuses only plain norms
            replace_forward(module, _gated_norm_forward)
        else:
            vars(module)["rms_norm_options"] = options
            replace_forward(module, _norm_forward)
        patched += 1
    others = "".join(f"; {count} {name} left stock (not a plain RMSNorm)" for name, count in kept.items())
    return f"{patched} deterministic RMSNorm{others}"
