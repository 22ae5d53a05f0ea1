"""Exports weights as the stock model has them: unsharded, under their stock names, and with adapters merged in."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from nemo_rl_lite.model.lazy import read
from nemo_rl_lite.model.multimodal import ORIGINAL, Original, fit_adapter_to_original, original_tensors, save_settings
from nemo_rl_lite.model.transforms.lora import Adapters, is_adapter, stock_name
from nemo_rl_lite.model.weight_files import write_weight_files
from nemo_rl_lite.parallel.dtensor import gathered
from nemo_rl_lite.utils.compat.transformers import as_in_checkpoint

MAX_MERGE_ERROR = 0.1  # of the adapters' update; a merged model that bf16 would change by more is saved in fp32


def _gathered(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return gathered(read(tensor), dtype)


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


def _merged_dtype(
    model: PreTrainedModel, adapters: Adapters, dtype: torch.dtype, may_widen: bool
) -> tuple[torch.dtype, str]:
    """Returns a dtype that keeps the adapters' update if it `may_widen`, and what to tell the user."""
    error = _bf16_merge_error(model, adapters)
    if error > MAX_MERGE_ERROR and may_widen:
        dtype = torch.float32
    name = str(dtype).removeprefix("torch.")
    note = f"LoRA: merged in {name}. Rounding to bfloat16 changes the adapters' update by {error:.1%} of its norm"
    if error > MAX_MERGE_ERROR:
        note += ", so to serve the model in bfloat16, load adapter/ unmerged"
    return dtype, note


def _distinct_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    """Returns the weights and the buffers to save. A tied weight has only its first name."""
    state = _stock_tensors(model.state_dict(keep_vars=True))
    first_names: dict[int, str] = {}
    for name, tensor in state.items():
        first_names.setdefault(id(tensor), name)
    return {name: state[name] for name in first_names.values()}


def _changed_weights(model: PreTrainedModel, adapters: Adapters | None, original: Original) -> dict[str, Tensor]:
    """Returns the weights that may differ from the original's."""
    tables = {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}
    return {
        name: weight
        for name, weight in _stock_tensors(dict(model.named_parameters())).items()
        if weight.requires_grad
        or (adapters and adapters.factors(name))
        or (original.has_new_tokens and weight in tables)
    }


def _gathered_layers(
    tensors: dict[str, Tensor], adapters: Adapters | None, dtype: torch.dtype, writes: bool
) -> Iterator[dict[str, Tensor]]:
    """Gathers a layer at a time, since the files may fuse its weights. Only the rank that `writes` gets them."""
    layers = defaultdict(list)
    for name in tensors:
        layer = re.match(r".*?\.\d+\.", name)
        layers[layer[0] if layer else name].append(name)
    for names in layers.values():
        wholes = {}
        for name in names:
            tensor = tensors[name]
            whole = full_weight(name, tensor, adapters, dtype, dtype) if isinstance(tensor, nn.Parameter) else tensor
            if writes:
                wholes[name] = whole.detach().cpu()
        yield wholes


def _write(model: PreTrainedModel, layers: Iterator[dict[str, Tensor]], dtype: torch.dtype, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    original = getattr(model, ORIGINAL, None)
    if original:
        save_settings(original, model, dtype, folder)
        write_weight_files(folder, original_tensors(original, layers))
        return
    config = getattr(model, "score_config", model.config)
    config.dtype = dtype
    if config is model.config:
        config.architectures = [type(model).__name__]
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
    config.save_pretrained(folder)
    write_weight_files(folder, (item for layer in layers for item in as_in_checkpoint(model, layer).items()))


def export_model(
    model: PreTrainedModel,
    adapters: Adapters | None,
    dtype: torch.dtype,
    folder: Path,
    writes: bool,
    may_widen: bool = True,
) -> list[str]:
    """Saves the model in transformers' format, and returns what to tell the user.

    Every rank must call this; the one that `writes` holds one file of it at a time.
    """
    notes = []
    if adapters:
        dtype, note = _merged_dtype(model, adapters, dtype, may_widen)
        notes.append(note)
    original = getattr(model, ORIGINAL, None)
    tensors = _changed_weights(model, adapters, original) if original else _distinct_tensors(model)
    layers = _gathered_layers(tensors, adapters, dtype, writes)
    try:
        if writes:
            _write(model, layers, dtype, folder)
    finally:  # also if the disk is full, or the other ranks would wait for this one
        for _ in layers:
            pass
        if adapters:
            adapters.save(folder / "adapter", writes)
    if adapters and original and writes:
        fit_adapter_to_original(original, model, folder / "adapter")
    return notes
