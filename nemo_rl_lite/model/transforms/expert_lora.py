"""LoRA on fused experts. Each expert has factors of its own, which stay apart from its weight.

peft adds its factors into a copy of all the experts' weights. That cannot be split by expert, and in bf16 it loses most
of a small update.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl_lite.model.lazy import whole_on_host
from nemo_rl_lite.model.transforms.experts import adapter_names, matrices_of, projections


def add_expert_adapters(experts: Any, rank: int, scale: Tensor) -> None:
    """Adds the factors, with the first values that peft gives a linear's: one uniform, and one zero."""
    experts.adapter_scale = scale
    for projection in projections(experts):
        weight = matrices_of(experts, projection)
        count, outputs, inputs = weight.shape
        bound = 1 / math.sqrt(inputs)
        down = torch.empty(count, rank, inputs, device=weight.device).uniform_(-bound, bound)
        up = torch.zeros(count, outputs, rank, device=weight.device)
        for name, factor in zip(adapter_names(projection), (down, up), strict=True):
            experts.register_parameter(name, nn.Parameter(factor))


def expert_factors(experts: Any, projection: str) -> tuple[Tensor, Tensor]:
    """Returns (left, right), where `left @ right` has the weight's shape."""
    down, up = (getattr(experts, name) for name in adapter_names(projection))
    return (down.mT, up.mT) if experts.is_transposed else (up, down)


def _peft_prefixes(experts: Any) -> dict[str, str]:
    """Maps each projection to the start of its factors' names. peft wraps the module for each, the first innermost."""
    in_order = [name for name, _ in experts.named_parameters() if name in projections(experts)]
    return dict(zip(in_order, ("base_layer.", ""), strict=True))


def from_peft_format(experts: Any, state: dict[str, Tensor], module_name: str) -> dict[str, Tensor]:
    """Takes the experts' factors out of an adapter's tensors, and returns them by their parameters' names."""
    factors = {}
    for projection, prefix in _peft_prefixes(experts).items():
        count = len(getattr(experts, projection))
        down_name, up_name = adapter_names(projection)
        down = state.pop(f"{module_name}.{prefix}lora_A.weight")
        up = state.pop(f"{module_name}.{prefix}lora_B.weight")
        factors[f"{module_name}.{down_name}"] = down.unflatten(0, (count, -1))
        factors[f"{module_name}.{up_name}"] = up.unflatten(1, (-1, count)).permute(2, 0, 1)
    return factors


def in_peft_format(experts: Any) -> dict[str, Tensor]:
    """Gathers the factors, under their names in an adapter's file. Every rank must call this."""
    state = {}
    for projection, prefix in _peft_prefixes(experts).items():
        down, up = (whole_on_host(getattr(experts, name)) for name in adapter_names(projection))
        state[f"{prefix}lora_A.weight"] = down.flatten(0, 1).contiguous()
        state[f"{prefix}lora_B.weight"] = up.permute(1, 2, 0).flatten(1).contiguous()
    return state
