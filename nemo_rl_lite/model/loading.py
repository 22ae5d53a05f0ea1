"""Builds sharded models without any rank but the first ever holding a whole one.

The first rank reads and probes the stock model. Every rank then shards an empty model, and fills it tensor by tensor.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedConfig

from nemo_rl_lite.config.schema import PolicyConfig
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.model.pretrained import load_model
from nemo_rl_lite.model.probe import Probe, build_logprob_model
from nemo_rl_lite.model.transforms.hybrid import keep_gpu_kernels_to_gpus
from nemo_rl_lite.model.transforms.lora import Adapters
from nemo_rl_lite.model.transforms.patch import patch_norms
from nemo_rl_lite.model.transforms.shard import find_layers, release
from nemo_rl_lite.ops.logprobs import LogitTransform
from nemo_rl_lite.parallel.dims import ParallelDims
from nemo_rl_lite.parallel.dtensor import local, region
from nemo_rl_lite.parallel.tensor import read_plan
from nemo_rl_lite.utils.errors import InputError, ReportedError

_SET_BY_LOADING = ("generation_config", "_weight_conversions")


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
    probe: Probe
    notes: list[str]

    def empty_model(self) -> LogprobModel:
        """Patched as the probed one was. Its weights are on the meta device."""
        with torch.device("meta"):
            config = copy.deepcopy(self.config)
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
        vars(model).update(self.attributes)
        weights = {name: nn.Parameter(model.get_parameter(name)) for name in self.first_names.values()}
        for name, tensor in (*self.buffers.items(), *((n, weights[first]) for n, first in self.first_names.items())):
            _assign(model, name, tensor)
        keep_gpu_kernels_to_gpus(model)
        patch_norms(model)
        model.set_attn_implementation(self.attention)
        return LogprobModel(model, self.transform, self.shares_prompts)


def _assign(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


def add_adapters(scorer: LogprobModel, config: PolicyConfig, seed: int, device: torch.device) -> Adapters | None:
    lora = config.dtensor_cfg.lora_cfg
    return Adapters(scorer.model, find_layers(scorer), lora, seed, device) if lora.enabled else None


def _read(config: PolicyConfig, seed: int) -> tuple[ModelSpec, dict[str, Tensor]]:
    scorer, notes, probe = build_logprob_model(load_model(config.model_name), config.max_total_sequence_length)
    model = scorer.model
    first = {weight: name for name, weight in model.named_parameters()}
    spec = ModelSpec(
        model.config,
        model.config._attn_implementation,
        {name: value for name, value in vars(model).items() if name in _SET_BY_LOADING},
        {name: buffer.detach().clone() for name, buffer in model.named_buffers(remove_duplicate=False)},
        {name: first[weight] for name, weight in model.named_parameters(remove_duplicate=False)},
        scorer.transform,
        scorer.shares_prompts,
        probe,
        notes,
    )
    add_adapters(scorer, config, seed, torch.device("cpu"))
    weights = {name: weight.detach() for name, weight in scorer.named_parameters(remove_duplicate=False)}
    scorer.to("meta")  # cycles may keep it alive, and it must not keep the weights
    return spec, weights


def read_on_first_rank(config: PolicyConfig, seed: int) -> tuple[ModelSpec, dict[str, Tensor]]:
    """Every rank must call this. Only the first gets the weights, but all get its error."""
    outcome: list[Any] = [None]
    weights: dict[str, Tensor] = {}
    if dist.get_rank() == 0:
        try:
            outcome[0], weights = _read(config, seed)
        except ReportedError as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], ReportedError):
        raise outcome[0]
    return outcome[0], weights


def allocate(scorer: LogprobModel, device: torch.device, offloaded: bool) -> None:
    """Gives a sharded, empty model its memory."""
    buffers = dict(scorer.named_buffers(remove_duplicate=False))
    scorer.to_empty(device="cpu" if offloaded else device)
    for name, buffer in buffers.items():
        _assign(scorer, name, buffer.to(device, copy=True))


@torch.no_grad()
def fill(scorer: LogprobModel, weights: dict[str, Tensor], device: torch.device) -> None:
    """Every rank must call this. It empties the first rank's `weights` as it goes."""
    for name, weight in scorer.named_parameters():
        whole = weights.pop(name) if dist.get_rank() == 0 else torch.empty(weight.shape)
        whole = whole.to(device, weight.dtype).contiguous()
        dist.broadcast(whole, 0)
        local(weight).copy_(whole[region(weight)].reshape_as(local(weight)))
    weights.clear()


@torch.no_grad()
def copy_weights(source: LogprobModel, target: LogprobModel) -> None:
    """Between two models that are sharded alike."""
    for to, weight in zip(target.parameters(), source.parameters(), strict=True):
        local(to).copy_(local(weight))


def check_layout(spec: ModelSpec, scorer: LogprobModel, layout: ParallelDims) -> list[str]:
    """Every rank must call this, with the weights that were probed. Returns what to tell the user."""
    if layout.model_parallel.size() == 1:
        return []
    if layout.cp.size() > 1 and not scorer.shares_prompts:
        raise InputError(f"policy.dtensor_cfg.context_parallel_size must be 1 for this model. {spec.notes[-1]}")
    spec.probe.check_split(scorer, layout.device)
    release(scorer)
    note = f"Mesh: {layout}, checked against the stock model"
    if layout.tp.size() > 1:
        empty = spec.empty_model()
        plan, whole = read_plan(empty.model, find_layers(empty))
        note += f"; {len(plan)} linears split"
        note += f"; not split, as its plan is not for linears: {', '.join(whole)}" if whole else ""
    return [note]
