"""Reads a model's own tensor-parallel plan, as transformers ships it."""

import re
from typing import Any

from torch import nn

from nemo_rl_lite.model.transforms.experts import find_experts
from nemo_rl_lite.model.transforms.linears import is_plain_linear
from nemo_rl_lite.parallel.tensor import SPLIT_DIMENSION, Plan, base_linear

_REPLICATED = ("replicated_with_grad_allreduce", "mla_kv_a_proj")  # as is whatever a plan does not name


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def read_plan(model: Any, layers: list[nn.Module]) -> tuple[Plan, list[str]]:
    """Returns the linears to split, and the blocks that stay whole because some part has a style that we lack."""
    in_layers = {module for layer in layers for module in layer.modules()}
    experts = find_experts(model)
    styles: dict[str, str] = {}
    whole_blocks: set[str] = set()
    for name, part in (*model.named_modules(), *model.named_parameters()):
        pattern = re.sub(r"\.\d+(?=\.|$)", ".*", name)
        style = model.tp_plan.get(pattern)
        if style is None or style in _REPLICATED or model.get_submodule(_parent(name)) not in in_layers:
            continue
        if name in experts or _parent(name) in experts:  # they are split by expert instead
            continue
        base = base_linear(part)
        if style in SPLIT_DIMENSION and isinstance(base, nn.Linear) and is_plain_linear(base):
            styles[name] = style
        else:
            whole_blocks.add(_parent(name))
    plan = {model.get_submodule(name): style for name, style in styles.items() if _parent(name) not in whole_blocks}
    without_layer_numbers = {re.sub(r".*\.\d+\.", "", block) for block in whole_blocks}
    return plan, sorted(without_layer_numbers)
