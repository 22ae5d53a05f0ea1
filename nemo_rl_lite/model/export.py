"""Exports weights as the stock model has them: unsharded, under their stock names, and with adapters merged in."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from nemo_rl_lite.model.transforms.lora import Adapters, is_adapter, stock_name

MAX_MERGE_ERROR = 0.1  # of the adapters' update; a merged model that bf16 would change by more is saved in fp32


def _gathered(tensor: Any, dtype: torch.dtype) -> Tensor:
    tensor = tensor.to(tensor.device_mesh.device_type)  # it may be offloaded
    if tensor.device_mesh.size() == 1:
        return tensor.to_local().to(dtype)
    return tensor.to(dtype).full_tensor()


def _stock_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {stock_name(name): tensor for name, tensor in tensors.items() if not is_adapter(name)}


def _update(name: str, adapters: Adapters | None, seen_as: torch.dtype) -> Tensor | None:
    """Returns what the adapters add to a weight, in fp32, or None if it has none."""
    factors = adapters.factors(name) if adapters else None
    if not (adapters and factors):
        return None
    left, right = (_gathered(factor, seen_as).float() for factor in factors)
    return (left @ right).mul_(adapters.scale)


@torch.no_grad()
def full_weight(
    name: str, shard: Tensor, adapters: Adapters | None, seen_as: torch.dtype, dtype: torch.dtype
) -> Tensor:
    """Gathers a weight and merges its adapter in. Every rank must call this.

    The weight and the adapter are rounded to `seen_as` first, and the result to `dtype`.
    """
    weight = _gathered(shard, seen_as)
    update = _update(name, adapters, seen_as)
    if update is not None:
        weight = update.add_(weight)
    return weight.to(dtype)


@torch.no_grad()
def _bf16_merge_error(model: PreTrainedModel, adapters: Adapters) -> float:
    """Returns the error of merging the adapters into bf16 weights, relative to their update. 1 is all of it."""
    squares = torch.zeros(2, dtype=torch.float64)
    for name, shard in _stock_tensors(dict(model.named_parameters())).items():
        update = _update(name, adapters, torch.float32)
        if update is None:
            continue
        weight = _gathered(shard, torch.bfloat16).float()
        kept = (weight + update).bfloat16() - weight
        squares += torch.stack([(kept - update).norm(), update.norm()]).cpu().square()
    error, size = squares.tolist()
    return math.sqrt(error / size) if size else 0.0


def _merged_dtype(model: PreTrainedModel, adapters: Adapters, dtype: torch.dtype) -> tuple[torch.dtype, str]:
    """Returns a dtype that keeps the adapters' update, and what to tell the user."""
    error = _bf16_merge_error(model, adapters)
    if error > MAX_MERGE_ERROR:
        dtype = torch.float32
    name = str(dtype).removeprefix("torch.")
    note = f"LoRA: merged in {name}. Rounding to bfloat16 changes the adapters' update by {error:.1%} of its norm"
    if error > MAX_MERGE_ERROR:
        note += ", so to serve the model in bfloat16, load adapter/ unmerged"
    return dtype, note


def export_model(
    model: PreTrainedModel, adapters: Adapters | None, dtype: torch.dtype, folder: Path, writes: bool
) -> list[str]:
    """Saves the model in transformers' format, and returns what to tell the user.

    Every rank must call this; the one that `writes` holds the model whole.
    """
    notes = []
    if adapters:
        dtype, note = _merged_dtype(model, adapters, dtype)
        notes.append(note)
    gathered: dict[int, Tensor | None] = {}  # by identity, so that tied weights stay one tensor
    state = _stock_tensors(model.state_dict(keep_vars=True))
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
    return notes
