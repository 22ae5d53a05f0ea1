"""Finds modules by the patterns that users give, and freezes those of `policy.frozen_modules`."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn
from transformers import PreTrainedModel

from nemo_rl_lite.utils.errors import InputError


def find_modules(model: nn.Module, patterns: Sequence[str], key: str) -> list[nn.Module]:
    """Returns the modules with weights whose names end in one of the patterns, in which * ? and [] are wildcards."""
    if not patterns:
        return []
    modules = {
        name: module for name, module in model.named_modules() if name and any(True for _ in module.parameters())
    }
    found = []
    for pattern in patterns:
        matches = [module for name, module in modules.items() if fnmatchcase(f".{name}", f"*.{pattern}")]
        if not matches:
            endings = dict.fromkeys(name.rpartition(".")[2] for name in modules)
            known = ", ".join(ending for ending in endings if not ending.isdigit())
            raise InputError(f"{key}: no module with weights has a name that ends in {pattern!r}; there are {known}")
        found += matches
    return found


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    for module in find_modules(model, patterns, "policy.frozen_modules"):
        module.requires_grad_(False)
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError("policy.frozen_modules: leaves no weight to train")


def describe_freezing(model: PreTrainedModel) -> str:
    frozen = sum(weight.numel() for weight in model.parameters() if not weight.requires_grad)
    total = sum(weight.numel() for weight in model.parameters())
    head = model.get_output_embeddings().weight
    is_tied = head is model.get_input_embeddings().weight and not head.requires_grad
    return f"Frozen: {frozen:,} of {total:,} parameters" + ("; the embedding and the head are one weight" * is_tied)
