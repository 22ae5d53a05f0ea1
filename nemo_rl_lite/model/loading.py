"""Loads sharded models, with no rank ever holding a whole one.

The first rank probes the stock model with lazy weights, and only it needs the files. Every rank then shards an empty
model, and fills it with the weights that the first reads and broadcasts, one at a time.
"""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME

from nemo_rl_lite.config.schema import PolicyConfig
from nemo_rl_lite.data.chat.tokenizer import new_tokens
from nemo_rl_lite.model.first_adapter import first_weights
from nemo_rl_lite.model.layers import find_layers
from nemo_rl_lite.model.lazy import read
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.model.multimodal import ORIGINAL, Original, describe_frozen, names_in_use
from nemo_rl_lite.model.pretrained import (
    load_generation_config,
    load_model,
    load_model_config,
    open_model,
    unreadable_weights,
)
from nemo_rl_lite.model.probe import Probe, build_logprob_model
from nemo_rl_lite.model.score import SCORE, classifier_config, first_score, tie_head
from nemo_rl_lite.model.towers import build_on_meta, is_multimodal
from nemo_rl_lite.model.transforms.lora import choose_trained
from nemo_rl_lite.model.transforms.tensor_plan import read_plan
from nemo_rl_lite.model.vocabulary import add_token_rows
from nemo_rl_lite.model.weight_files import WeightFiles
from nemo_rl_lite.ops.logprobs import LogitTransform
from nemo_rl_lite.parallel.dims import ParallelDims
from nemo_rl_lite.parallel.dtensor import local
from nemo_rl_lite.parallel.fsdp import release
from nemo_rl_lite.utils.compat.torch import parameter_table, shard_region
from nemo_rl_lite.utils.compat.transformers import (
    attention_implementation,
    attributes_set_by_loading,
    match_conversions_to_files,
    weight_paths,
)
from nemo_rl_lite.utils.errors import InputError, ReportedError, summarize


@dataclass(frozen=True)
class ModelSpec:
    """All of a probed model but its weights."""

    config: PreTrainedConfig
    attention: str
    attributes: dict[str, Any]
    buffers: dict[str, Tensor]
    first_names: dict[str, str]  # of each weight; tied ones have the same
    transform: LogitTransform
    shares_prompts: bool
    skipping_obstacle: str | None  # why the last layer must run at every token
    probe: Probe
    notes: list[str]
    score_config: PreTrainedConfig | None = None  # of its export, if it is a reward model

    def empty_model(self) -> LogprobModel:
        """Builds the stock model, with its weights on the meta device."""
        model = build_on_meta(self.config)
        vars(model).update(self.attributes)
        for name, buffer in self.buffers.items():
            assign(model, name, buffer)
        weights = {name: nn.Parameter(model.get_parameter(name)) for name in self.first_names.values()}
        for name, first_name in self.first_names.items():
            assign(model, name, weights[first_name])
        return LogprobModel(model, self.transform, self.shares_prompts)


def assign(model: nn.Module, name: str, tensor: Tensor) -> None:
    """Sets the weight or buffer of this dotted name."""
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


def _open(
    config: PolicyConfig, has_new_tokens: bool, is_scoring: bool
) -> tuple[PreTrainedModel, dict[str, Any], list[str]]:
    """Opens the stock model with lazy weights, if it can. Also returns its `attributes` and what to tell the user."""
    name = config.model_name
    revision = config.revision
    model_config = load_model_config(name, revision=revision)
    if is_scoring:  # a reward model's files have no head
        model_config.tie_word_embeddings = True
        model_config.get_text_config().tie_word_embeddings = True
    try:
        files = WeightFiles(weight_paths(name, revision, model_config))
        if Path(name, ADAPTER_CONFIG_NAME).exists():
            raise ValueError("the folder has an adapter")
        model = open_model(model_config, files)
        if model.can_generate():
            model.generation_config = load_generation_config(name, revision, model.generation_config)
    except ReportedError:
        raise
    except Exception as error:  # a model's own loading code may need its weights' memory
        if is_multimodal(model_config):  # its export needs lazy weights
            raise unreadable_weights(name, revision, error) from None
        model = load_model(name, revision)
        note = f"Weights: read whole on the first worker, since they cannot be streamed: {summarize(error)}"
        return model, attributes_set_by_loading(model), [note]

    how = "streamed from their files" if files.can_be_mapped else "read whole on the first worker, from old .bin files"
    notes = [f"Weights: {how}"]
    attributes = {}
    if is_multimodal(model_config):
        match_conversions_to_files(model, {used: files.meta[used] for used in names_in_use(model)})
        if is_scoring:
            notes.append("Towers: left out, since a reward model reads only text")
        else:
            attributes[ORIGINAL] = Original.find(name, revision, files, has_new_tokens)
            notes.append(describe_frozen(model, files))
    return model, attributes | attributes_set_by_loading(model), notes


def _read_into_memory(model: PreTrainedModel, with_tables: bool) -> None:
    """Reads the buffers and the vectors, which are small, and perhaps the embeddings and the head."""
    wanted = {weight for weight in model.parameters() if weight.dim() < 2}
    if with_tables:
        wanted.update(model.get_input_embeddings().parameters(), model.get_output_embeddings().parameters())
    # Copies, since a view of a file would keep all of that file mapped.
    in_memory = {weight: nn.Parameter(read(weight).clone(), weight.requires_grad) for weight in wanted}
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        assign(model, name, in_memory.get(weight, weight))
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        assign(model, name, read(buffer).clone())


def open_stock(config: PolicyConfig, is_scoring: bool) -> tuple[PreTrainedModel, dict[str, Any], list[str]]:
    """Opens the stock model, with the added tokens. Also returns its `attributes` and what to tell the user."""
    spellings = new_tokens(config)
    stock, attributes, notes = _open(config, bool(spellings), is_scoring)
    if is_scoring:
        tie_head(stock)
    _read_into_memory(stock, with_tables=bool(spellings))
    add_token_rows(stock, spellings)
    return stock, attributes, notes


def _read(config: PolicyConfig, seed: int, scores: Collection[int] | None) -> tuple[ModelSpec, dict[str, Tensor]]:
    stock, attributes, reading_notes = open_stock(config, scores is not None)
    lm, notes, probe = build_logprob_model(stock, config.max_total_sequence_length)
    model = lm.model
    first_names = {weight: name for name, weight in model.named_parameters()}
    spec = ModelSpec(
        config=model.config,
        attention=attention_implementation(model),
        attributes=attributes,
        buffers={name: buffer.detach().clone() for name, buffer in model.named_buffers(remove_duplicate=False)},
        first_names={name: first_names[weight] for name, weight in model.named_parameters(remove_duplicate=False)},
        transform=lm.transform,
        shares_prompts=lm.shares_prompts,
        skipping_obstacle=probe.skipping_obstacle(lm),
        probe=probe,
        notes=reading_notes + notes,
        score_config=None if scores is None else classifier_config(model, scores),
    )
    choose_trained(lm, config, seed, torch.device("cpu"))
    weights = {name: weight.detach() for name, weight in lm.named_parameters(remove_duplicate=False)}
    if scores is not None:
        files = WeightFiles(weight_paths(config.model_name, config.revision, model.config))
        weights[f"model.{SCORE}"] = first_score(model, files, seed)
    adapter = config.dtensor_cfg.lora_cfg.adapter
    if adapter:
        weights |= {f"model.{name}": own for name, own in first_weights(adapter, model, scores is not None).items()}
    for module in lm.modules():  # reference cycles may keep them alive, and they must not keep the weights
        parameter_table(module).clear()
    return spec, weights


def read_on_first_rank(
    config: PolicyConfig, seed: int, scores: Collection[int] | None = None
) -> tuple[ModelSpec, dict[str, Tensor]]:
    """Reads and probes a model. Every rank must call this, and gets the spec or the error; the first gets weights."""
    outcome: list[Any] = [None]
    weights: dict[str, Tensor] = {}
    if dist.get_rank() == 0:
        try:
            outcome[0], weights = _read(config, seed, scores)
        except ReportedError as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], ReportedError):
        raise outcome[0]
    return outcome[0], weights


def allocate(lm: LogprobModel, device: torch.device, offloaded: bool) -> None:
    """Gives a sharded, empty model its memory."""
    buffers = dict(lm.named_buffers(remove_duplicate=False))
    lm.to_empty(device="cpu" if offloaded else device)
    for name, buffer in buffers.items():
        assign(lm, name, buffer.to(device, copy=True))


@torch.no_grad()
def fill(lm: LogprobModel, weights: dict[str, Tensor], device: torch.device) -> None:
    """Broadcasts the first rank's `weights` into the shards, and empties the dict. Every rank must call this."""
    # The largest go first: on a CPU, the shards that are not yet filled take no memory.
    for name, weight in sorted(lm.named_parameters(), key=lambda item: -item[1].numel()):
        if dist.get_rank() == 0:
            whole = read(weights.pop(name)).to(device, weight.dtype).contiguous()
        else:
            whole = torch.empty(weight.shape, dtype=weight.dtype, device=device)
        dist.broadcast(whole, 0)
        shard = local(weight)
        shard.copy_(whole[shard_region(weight)].reshape_as(shard))
        del whole  # before the next is read
    weights.clear()


@torch.no_grad()
def copy_weights(source: LogprobModel, target: LogprobModel) -> None:
    """Copies between two models that are sharded alike."""
    for destination, weight in zip(target.parameters(), source.parameters(), strict=True):
        local(destination).copy_(local(weight))


def check_model_parallel(spec: ModelSpec, lm: LogprobModel, dims: ParallelDims) -> list[str]:
    """Checks a split model against the probe, and returns what to tell the user. Every rank must call this."""
    if not dims.splits_the_model:
        return []
    if dims.cp.size() > 1 and not lm.shares_prompts:
        raise InputError(f"policy.dtensor_cfg.context_parallel_size must be 1 for this model. {spec.notes[-1]}")
    spec.probe.check_split(lm, dims.device)
    release(lm)
    note = f"Mesh: {dims}, checked against the stock model"
    if dims.tp.size() > 1:
        empty = spec.empty_model()
        plan, whole_blocks = read_plan(empty.model, find_layers(empty))
        note += f"; {len(plan)} linears split"
        if whole_blocks:
            note += f"; not split, as its plan is not for linears: {', '.join(whole_blocks)}"
    return [note]
