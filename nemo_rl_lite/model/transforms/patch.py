"""Swaps our operators into a loaded model. Only `forward` changes, so parameters and their names stay as they were."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from nemo_rl_lite.ops.backends import cpu
from nemo_rl_lite.ops.linear import emulates_bf16, recompute_in_backward, wide_linear
from nemo_rl_lite.ops.rms_norm import rms_norm

_NORM_STYLES = (
    {"unit_offset": False, "round_first": True},  # Llama
    {"unit_offset": False, "round_first": False},  # OLMo 2, torch
    {"unit_offset": True, "round_first": False},  # Gemma
)


@functools.cache
def _with_forward(base: type, forward: Callable[..., Tensor]) -> type:
    """A subclass, not an attribute of each module, so that torch.compile reuses one layer's graph for the next."""
    return type(base.__name__, (base,), {"forward": forward})


def replace_forward(module: Any, forward: Callable[..., Tensor]) -> None:
    module.__class__ = _with_forward(module.__class__, forward)


def _norm_forward(self: Any, x: Tensor) -> Tensor:
    return recompute_in_backward(functools.partial(rms_norm, **self.rms_norm_options), x, self.weight.to(x.dtype))


@torch.no_grad()
def _norm_options(norm: nn.Module) -> dict[str, Any] | None:
    """Finds what a norm computes by running it in bf16, where the styles differ. None if it is none of ours."""
    parameters = dict(norm.named_parameters())
    eps = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    takes_one_input = len(inspect.signature(norm.forward).parameters) == 1
    if list(parameters) != ["weight"] or parameters["weight"].dim() != 1 or not eps or not takes_one_input:
        return None
    noise = torch.randn(65, len(parameters["weight"]), generator=torch.Generator().manual_seed(0))
    weight = noise[0].bfloat16()
    x = (noise[1:] * torch.logspace(-4, 1, 64)[:, None]).bfloat16()  # the small rows show where eps goes
    try:
        stock = torch.func.functional_call(norm, {"weight": weight}, (x,))
    except (RuntimeError, ValueError, IndexError):  # it wants an input of another shape
        return None
    for style in _NORM_STYLES:
        ours = rms_norm(x, weight, eps, **style)
        # Another summation order moves a rare element by one rounding; another style moves a quarter of them.
        if (stock.dtype, stock.shape) == (ours.dtype, ours.shape) and (stock == ours).float().mean() > 0.99:
            return {"eps": float(eps), **style}
    return None


def patch_norms(model: nn.Module) -> str:
    """Makes each RMSNorm the deterministic operator with the same meaning, and says what was done."""
    patched = 0
    kept: Counter[str] = Counter()
    for module in model.modules():
        name = type(module).__name__
        if "Norm" not in name or next(module.children(), None) is not None:
            continue
        if options := _norm_options(module):
            vars(module)["rms_norm_options"] = options
            replace_forward(module, _norm_forward)
            patched += 1
        else:
            kept[name] += 1
    others = "".join(f"; {count} {name} left stock (not a plain RMSNorm)" for name, count in kept.items())
    return f"{patched} deterministic RMSNorm{others}"


@torch.no_grad()
def is_plain_linear(module: nn.Module) -> bool:
    """A subclass counts if it computes just the product, as Falcon's does and an experts' router does not."""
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
    """As (outputs, inputs)."""
    return linear.weight.T if isinstance(linear, Conv1D) else linear.weight


def _wide_forward(self: Any, x: Tensor) -> Tensor:
    return wide_linear(x, matrix_of(self), self.bias)


def patch_linears(model: nn.Module, device: torch.device, dtype: torch.dtype, compiled: bool = False) -> None:
    """Where our products are faster than torch's for a model that computes in this dtype."""
    is_faster = device.type == "cpu" and not compiled and cpu.supports(torch.ones(1, dtype=dtype))
    for module in filter(is_plain_linear, model.modules() if is_faster or emulates_bf16(device, dtype) else ()):
        replace_forward(module, _wide_forward)
