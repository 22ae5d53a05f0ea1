"""Exports a checkpoint in one process, without workers or a GPU. It holds a layer and one output file at a time."""

from collections.abc import Callable, Collection
from pathlib import Path

import torch
from torch import Tensor, nn

from nemo_rl_lite.checkpoint.tensors import Reader
from nemo_rl_lite.config.schema import PolicyConfig
from nemo_rl_lite.model.dtypes import DTYPES
from nemo_rl_lite.model.export import export_model
from nemo_rl_lite.model.layers import find_layers
from nemo_rl_lite.model.lazy import lazy_tensors
from nemo_rl_lite.model.loading import assign, open_stock
from nemo_rl_lite.model.score import SCORE, add_score, classifier_config
from nemo_rl_lite.model.state import WEIGHT
from nemo_rl_lite.model.transforms.lora import Adapters
from nemo_rl_lite.ops.adamw import split
from nemo_rl_lite.utils.errors import InputError


class _SavedWeights:
    """A checkpoint's trained weights, each joined from the ranks' shards when it is read."""

    def __init__(self, files: list[Path]) -> None:
        self._reader = Reader(files)
        names = [name for name in self._reader if name.startswith(f"{WEIGHT}/")]
        self.meta = {name.partition("/")[2]: torch.empty(self._reader.shape(name), device="meta") for name in names}
        self.in_bfloat16: Collection[str] = ()

    def reader(self) -> Callable[[str], Tensor]:
        return self._read

    def _read(self, name: str) -> Tensor:
        exact = self._reader.read(f"{WEIGHT}/{name}")
        if name not in self.in_bfloat16:
            return exact
        weight = torch.empty_like(exact, dtype=torch.bfloat16)
        split(exact, weight, torch.empty_like(exact, dtype=torch.int16))  # it breaks ties as the run did
        return weight


def _put_in(model: nn.Module, saved: _SavedWeights) -> None:
    """Replaces the weights that were trained, and freezes the others."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    replacements = {}
    for name, tensor in lazy_tensors(saved).items():
        if name not in parameters or parameters[name].shape != tensor.shape:
            raise InputError(f"the checkpoint's {name} is not a weight of the model that the run began with")
        replacements[parameters[name]] = nn.Parameter(tensor)
    model.requires_grad_(False)
    for name, parameter in parameters.items():
        assign(model, name, replacements.get(parameter, parameter))


def export_checkpoint(
    config: PolicyConfig, files: list[Path], dtype: torch.dtype | None, last_ids: Collection[int], folder: Path
) -> list[str]:
    """Writes what the run would have at that step, or else in `dtype`. Returns what to tell the user.

    `last_ids` are the tokens that end a conversation, which a reward model's config depends on.
    """
    saved = _SavedWeights(files)
    is_scoring = SCORE in saved.meta
    model, attributes, _ = open_stock(config, is_scoring)
    vars(model).update(attributes)
    score_config = classifier_config(model, last_ids) if is_scoring else None
    layers = find_layers(model)
    lora = config.dtensor_cfg.lora_cfg
    adapters = Adapters(model, layers, lora, seed=0, device=torch.device("cpu")) if lora.enabled else None
    if score_config:
        add_score(model, score_config)
    _put_in(model, saved)

    stored = DTYPES[config.precision].layers
    if stored == torch.bfloat16 and dtype != torch.float32:
        in_layers = {weight for layer in layers for weight in layer.parameters()}
        saved.in_bfloat16 = {name for name, weight in model.named_parameters() if weight in in_layers}
    return export_model(model, adapters, dtype or stored, folder, writes=True, may_widen=dtype is None)
