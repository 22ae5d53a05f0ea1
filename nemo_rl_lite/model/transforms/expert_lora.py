"""LoRA on fused experts. Each expert has factors of its own, which stay apart from its weight.

peft adds its factors into a copy of all the experts' weights. That cannot be split by expert, and in bf16 it loses most
of a small update.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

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


def in_peft_format(experts: Any) -> dict[str, Tensor]:
    """Gathers the factors, under their names in an adapter's file. Every rank must call this."""
    state = {}
    # peft wraps the module once for each weight, the first one innermost.
    in_order = [name for name, _ in experts.named_parameters() if name in projections(experts)]
    for prefix, projection in zip(("base_layer.", ""), in_order, strict=True):
        down, up = (getattr(experts, name).detach().full_tensor().cpu() for name in adapter_names(projection))
        state[f"{prefix}lora_A.weight"] = down.flatten(0, 1).contiguous()
        state[f"{prefix}lora_B.weight"] = up.permute(1, 2, 0).flatten(1).contiguous()
    return state
