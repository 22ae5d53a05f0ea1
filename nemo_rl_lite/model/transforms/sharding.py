"""The transforms that split a model over the mesh."""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard

from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.model.transforms.build import Build
from nemo_rl_lite.model.transforms.experts import find_experts
from nemo_rl_lite.model.transforms.tensor_plan import read_plan
from nemo_rl_lite.parallel.dims import ParallelDims
from nemo_rl_lite.parallel.dtensor import local_weight, weights_seen_as
from nemo_rl_lite.parallel.expert import split_experts
from nemo_rl_lite.parallel.fsdp import shard_module
from nemo_rl_lite.parallel.tensor import on_local_shards, split_layers
from nemo_rl_lite.parallel.vocabulary import SplitSoftmax, split_vocabulary, vocabulary_obstacle
from nemo_rl_lite.utils.errors import InputError


def expert_parallel(build: Build) -> None:
    for experts in find_experts(build.lm).values():
        experts.dims = build.dims
        if build.dims.ep.size() > 1:
            split_experts(experts, build.dims.ep)
            build.split_by_expert.update(experts.parameters(recurse=False))


def model_parallel(build: Build) -> None:
    """Splits the layers' weights by tensor parallelism. Context parallelism needs only the mesh."""
    lm = build.lm
    lm.dims = build.dims
    if build.dims.tp.size() == 1:
        return
    lm.sequence_parallel = build.config.dtensor_cfg.sequence_parallel
    if lm.sequence_parallel and not lm.shares_prompts:
        raise InputError("policy.dtensor_cfg.sequence_parallel needs a model that can be packed, and this one cannot")
    plan, _ = read_plan(lm.model, build.layers)
    build.rowwise_with_bias = split_layers(build.layers, plan, build.dims.tp, lm.sequence_parallel)


def vocabulary_parallel(build: Build) -> None:
    """Splits the embedding and the head by vocabulary, under tensor parallelism."""
    lm = build.lm
    tp = build.dims.tp
    if tp.size() == 1:
        return
    obstacle = vocabulary_obstacle(lm.model, tp.size())
    if obstacle:
        lm.notes.append(f"Head: whole on each worker, which takes a share of the scored tokens, since {obstacle}")
        return
    modules = split_vocabulary(lm.model, tp)
    build.split_by_vocabulary.update(weight for module in modules for weight in module.parameters(recurse=False))
    lm.softmax = SplitSoftmax(tp)
    lm.notes.append("Head: split by vocabulary, as is the embedding")
    _unwrap_in_forward(lm, modules)


def local_shards(build: Build) -> None:
    """Unwraps the weights that are still DTensors when a layer runs."""
    if build.dims.tp.size() > 1 or build.dims.ep.size() > 1 or not build.uses_fsdp:
        for layer in build.layers:
            layer.forward = on_local_shards(layer, build.rowwise_with_bias, build.dims.tp)


def _as_one_rank_dtensors(lm: LogprobModel, dims: ParallelDims) -> None:
    """Wraps the weights as FSDP would, so that the optimizer, checkpoints and refits meet one kind."""
    wrapped = {}
    for weight in lm.parameters():
        wrapped[weight] = nn.Parameter(DTensor.from_local(weight.data, dims.world, [Shard(0)]), weight.requires_grad)
    for module in lm.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            module.register_parameter(name, wrapped[weight])
    _unwrap_in_forward(lm, lm.outside_layers)


def _unwrap_in_forward(lm: LogprobModel, modules: list[nn.Module]) -> None:
    """Makes the model compute with this rank's shards of the weights of these modules outside the layers."""

    def local_forward(*arguments: Any) -> Any:
        with weights_seen_as(local_weight, modules):
            return LogprobModel.forward(lm, *arguments)

    vars(lm)["forward"] = local_forward


def fsdp(build: Build) -> None:
    """Makes each layer an FSDP group. All else is the root's, which is sharded over all ranks and stays in fp32."""
    if not build.uses_fsdp:
        _as_one_rank_dtensors(build.lm, build.dims)
        return
    reduce_dtype = getattr(torch, build.config.grad_reduce_dtype)
    dims = build.dims
    experts = (build.split_by_expert, dims.expert_fsdp)
    for layer in build.layers:
        shard_module(layer, dims.fsdp, build.dtypes.compute, reduce_dtype, build.offloaded, experts)
    vocabulary = (build.split_by_vocabulary, dims.fsdp)
    shard_module(build.lm, dims.world, torch.float32, torch.float32, build.offloaded, vocabulary)
