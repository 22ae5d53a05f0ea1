"""Finds out whether a model is batch-invariant, so that a sampler can give its logprobs to the bit."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from nemo_rl_lite.batch import Group, Pack, build_pack
from nemo_rl_lite.model.loading import ModelSpec
from nemo_rl_lite.model.transforms.attention import recording_attention
from nemo_rl_lite.ops.attention.paged import KERNELS, AttentionLayer
from nemo_rl_lite.ops.backends import cpu

# On a CPU, PyTorch's matmuls sum in an order that depends on their shapes. These activations take a tensor's last
# elements, and each thread's, through other code than the rest: too few elements for a probe of values to notice.
_MATMULS = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "conv1d"}
_ACTIVATIONS = {"silu", "gelu", "sigmoid", "softplus", "mish", "elu"}


def has_experts(weight_names: Sequence[str]) -> bool:
    return any("expert" in name or "moe" in name for name in weight_names)


def known_obstacle(spec: ModelSpec, device: torch.device) -> str | None:
    """Returns why a model is not batch-invariant, if that is known before it runs."""
    if not spec.shares_prompts:
        return "the model runs one sequence at a time, on its own attention or recurrent layers"
    if any(name.endswith(".A_log") for name in spec.first_names):
        return "its recurrent layers round differently a token at a time"
    if any(name.endswith(".sinks") for name in spec.first_names):
        return "the sampler's attention has no sinks"
    if has_experts(list(spec.first_names)):
        return "the matmuls of its experts depend on how many tokens each gets"
    if device.type == "cpu" and not cpu.supports(torch.ones(1)):
        return f"the CPU kernels are {cpu.describe()}"
    return None


class _VariantOperators(TorchFunctionMode):
    """Collects the names of the operators that run and are known to depend on the batch."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "").strip("_")
        is_outer_product = name == "matmul" and args[0].shape[-1] == 1  # as in RoPE; it sums nothing
        if name in _MATMULS | _ACTIVATIONS and not is_outer_product:
            self.names.add(name)
        return function(*args, **(kwargs or {}))


def trace(forward: Callable[[Pack], object], device: torch.device) -> tuple[list[AttentionLayer], str | None]:
    """Runs a few tokens. Returns the attention layers, and why the model is not batch-invariant, or None."""
    pack = build_pack([Group([3, 4], [[5, 6]])]).to(device)
    operators = _VariantOperators()
    with recording_attention() as layers, operators if device.type == "cpu" else nullcontext():
        forward(pack)
    if not layers:
        return layers, "it has no attention"
    for layer in layers:
        if layer.kernel not in KERNELS:
            return layers, f"its attention layers run on {layer.kernel}"
    if operators.names:
        return layers, f"it calls PyTorch's {', '.join(sorted(operators.names))}, whose rounding depends on the batch"
    return layers, None
