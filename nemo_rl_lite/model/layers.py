"""Finds a model's transformer layers, whatever its architecture calls them."""

from collections import Counter

from torch import nn


def _outermost_list_items(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList) and not any(isinstance(item, nn.ModuleList) for item in module):
        return list(module)
    return [item for child in module.children() for item in _outermost_list_items(child)]


def find_layers(model: nn.Module) -> list[nn.Module]:
    """Returns the repeated blocks. One that shares a weight is left out, since FSDP needs tied weights in one group."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    return [layer for layer in _outermost_list_items(model) if {uses[p] for p in layer.parameters()} == {1}]
