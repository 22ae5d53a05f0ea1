"""Exports weights as the stock model has them: unsharded, under their stock names, and with adapters merged in."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from nemo_rl_lite.model.transforms.lora import Adapters


def _gathered(tensor: Any, dtype: torch.dtype) -> Tensor:
    tensor = tensor.to(tensor.device_mesh.device_type)  # it may be offloaded
    if tensor.device_mesh.size() == 1:
        return tensor.to_local().to(dtype)
    return tensor.to(dtype).full_tensor()


def stock_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drops the adapters' tensors, and undoes peft's renaming of the rest."""
    return {name.replace(".base_layer.", "."): tensor for name, tensor in tensors.items() if ".lora_" not in name}


@torch.no_grad()
def full_weight(
    name: str, shard: Tensor, adapters: Adapters | None, seen_as: torch.dtype, dtype: torch.dtype
) -> Tensor:
    """Gathers a weight and merges its adapter in. Every rank must call this.

    The weight and the adapter are rounded to `seen_as` first, and the result to `dtype`.
    """
    weight = _gathered(shard, seen_as)
    factors = adapters.factors(name) if adapters else None
    if adapters and factors:
        left, right = (_gathered(factor, seen_as).float() for factor in factors)
        weight = torch.addmm(weight.float(), left, right, alpha=adapters.scale)
    return weight.to(dtype)


def export_model(
    model: PreTrainedModel, adapters: Adapters | None, dtype: torch.dtype, folder: Path, writes: bool
) -> None:
    """Saves the model in transformers' format. Every rank must call this; the one that `writes` holds it whole."""
    gathered: dict[int, Tensor | None] = {}  # by identity, so that tied weights stay one tensor
    state = stock_names(model.state_dict(keep_vars=True))
    for name, tensor in state.items():
        if id(tensor) not in gathered:
            whole = full_weight(name, tensor, adapters, dtype, dtype) if isinstance(tensor, DTensor) else tensor
            gathered[id(tensor)] = whole.detach().cpu() if writes else None
    if writes:
        model.save_pretrained(folder, state_dict={name: gathered[id(tensor)] for name, tensor in state.items()})
        model.config.dtype = dtype  # save_pretrained wrote that of the embeddings' fp32 shards
        model.config.save_pretrained(folder)
    if adapters:
        adapters.save(folder / "adapter", writes)
