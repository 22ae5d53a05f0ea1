"""The transforms that turn an empty stock model into the one that trains, in the order that they are applied.

Each later wrapper of a layer's forward goes around the earlier ones. FP8 comes after all of them, in `Loader`,
since a model and its reference share its scales.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.utils.checkpoint import checkpoint

from nemo_rl_lite.config.schema import PolicyConfig
from nemo_rl_lite.model.dtypes import Dtypes
from nemo_rl_lite.model.layers import find_layers
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.model.transforms.attention import set_attention
from nemo_rl_lite.model.transforms.fuse import fuse_blocks, patch_activations
from nemo_rl_lite.model.transforms.hybrid import keep_gpu_kernels_to_gpus
from nemo_rl_lite.model.transforms.last_layer import skip_unread_tokens
from nemo_rl_lite.model.transforms.linears import patch_linears
from nemo_rl_lite.model.transforms.lora import Adapters, add_adapters
from nemo_rl_lite.model.transforms.norms import patch_norms
from nemo_rl_lite.model.transforms.tensor_plan import read_plan
from nemo_rl_lite.ops.backends import cpu
from nemo_rl_lite.parallel.dims import ParallelDims
from nemo_rl_lite.parallel.dtensor import local_weight, weights_seen_as
from nemo_rl_lite.parallel.fsdp import needs_fsdp, shard_module
from nemo_rl_lite.parallel.tensor import on_local_shards, split_layers


@dataclass(kw_only=True)
class Patching:
    """A model on its way through the transforms that decide its numbers, which the exact sampler applies too."""

    lm: LogprobModel
    attention: str  # the name of an implementation
    config: PolicyConfig
    dtypes: Dtypes
    device: torch.device
    seed: int
    adapters: Adapters | None = None
    fused: str | None = None  # what to tell the user

    @functools.cached_property
    def layers(self) -> list[nn.Module]:
        return find_layers(self.lm)


@dataclass(kw_only=True)
class Build(Patching):
    """A model on its way through all the transforms, with all that they read and find."""

    dims: ParallelDims
    offloaded: bool
    skipping_obstacle: str | None  # why the last layer must run at every token
    rowwise_with_bias: set[nn.Module] = field(default_factory=set)

    @property
    def uses_fsdp(self) -> bool:
        return needs_fsdp(self.config, self.dims.world.size(), self.offloaded)


def hybrid_kernels(build: Patching) -> None:
    keep_gpu_kernels_to_gpus(build.lm.model)


def deterministic_norms(build: Patching) -> None:
    patch_norms(build.lm.model)


def packed_attention(build: Patching) -> None:
    set_attention(build.lm.model, build.attention)


def lora(build: Patching) -> None:
    build.adapters = add_adapters(build.lm, build.config, build.seed, build.device)


def our_matmul(build: Patching) -> None:
    patch_linears(build.lm, build.device, build.dtypes.compute, build.config.compile, build.lm.batch_invariant)


def fused_kernels(build: Patching) -> None:
    has_kernels = build.device.type == "cuda" or cpu.supports(torch.ones(1, dtype=build.dtypes.compute))
    if has_kernels and not build.config.compile:
        build.fused = fuse_blocks(build.lm)
        patch_activations(build.lm)


def storage_dtypes(build: Patching) -> None:
    """Stores the layers in the precision's dtype, and all else in fp32. Buffers stay: RoPE's must be fp32."""
    lm = build.lm
    in_layers = {module for layer in build.layers for module in layer.modules()}
    lm.compute = build.dtypes.compute
    lm.rounding = build.dtypes.compute
    lm.outside_layers = [module for module in lm.model.modules() if module not in in_layers]
    for module in lm.modules():
        dtype = build.dtypes.layers if module in in_layers else torch.float32
        for parameter in module.parameters(recurse=False):
            parameter.data = parameter.data.to(dtype).contiguous()


def last_layer(build: Build) -> None:
    if build.config.compile:
        build.skipping_obstacle = "it would be compiled apart from the others"
    if build.dims.cp.size() > 1:
        build.skipping_obstacle = "under context parallelism the rank with the most scored tokens sets the pace"
    if build.skipping_obstacle is None:
        skip_unread_tokens(build.lm)


def model_parallel(build: Build) -> None:
    """Splits the layers' weights by tensor parallelism. Context parallelism needs only the mesh."""
    build.lm.dims = build.dims
    if build.dims.tp.size() > 1:
        plan, _ = read_plan(build.lm.model, build.layers)
        build.rowwise_with_bias = split_layers(build.layers, plan, build.dims.tp)


def compile_layers(build: Build) -> None:
    if build.config.compile:
        for layer in build.layers:
            layer.forward = torch.compile(layer.forward, dynamic=True)


def _casting(layer: nn.Module, lm: LogprobModel) -> Callable[..., Any]:
    forward = layer.forward
    modules = list(layer.modules())

    @functools.wraps(forward)
    def cast_forward(*arguments: Any, **options: Any) -> Any:
        with weights_seen_as(lm.as_computed, modules):
            return forward(*arguments, **options)

    return cast_forward


def compute_dtype(build: Build) -> None:
    """Casts a layer's weights as it runs, unless FSDP has done so."""
    for layer in build.layers:
        layer.forward = _casting(layer, build.lm)


def local_shards(build: Build) -> None:
    """Unwraps the weights that are still DTensors when a layer runs."""
    if build.dims.tp.size() > 1 or not build.uses_fsdp:
        for layer in build.layers:
            layer.forward = on_local_shards(layer, build.rowwise_with_bias, build.dims.tp)


def _checkpointed(layer: nn.Module, index: int, lm: LogprobModel) -> Callable[..., Any]:
    forward = layer.forward

    @functools.wraps(forward)
    def choosing_forward(*arguments: Any, **options: Any) -> Any:
        if index < lm.recomputed_layers:
            return checkpoint(forward, *arguments, use_reentrant=False, **options)
        return forward(*arguments, **options)

    return choosing_forward


def activation_checkpointing(build: Build) -> None:
    """Recomputes the first layers: when backward reaches them, the others' activations are gone."""
    if build.config.dtensor_cfg.activation_checkpointing:
        for index, layer in enumerate(build.layers):
            layer.forward = _checkpointed(layer, index, build.lm)


def _as_one_rank_dtensors(lm: LogprobModel, dims: ParallelDims) -> None:
    """Wraps the weights as FSDP would, so that the optimizer, checkpoints and refits meet one kind."""
    wrapped = {}
    for weight in lm.parameters():
        wrapped[weight] = nn.Parameter(DTensor.from_local(weight.data, dims.world, [Shard(0)]), weight.requires_grad)
    for module in lm.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            module.register_parameter(name, wrapped[weight])

    def local_forward(*arguments: Any) -> Any:
        with weights_seen_as(local_weight, lm.outside_layers):
            return LogprobModel.forward(lm, *arguments)

    vars(lm)["forward"] = local_forward


def fsdp(build: Build) -> None:
    """Makes each layer an FSDP group. All else is the root's, which is sharded over all ranks and stays in fp32."""
    if not build.uses_fsdp:
        _as_one_rank_dtensors(build.lm, build.dims)
        return
    reduce_dtype = getattr(torch, build.config.grad_reduce_dtype)
    for layer in build.layers:
        shard_module(layer, build.dims.fsdp, build.dtypes.compute, reduce_dtype, build.offloaded)
    shard_module(build.lm, build.dims.world, torch.float32, torch.float32, build.offloaded)


NUMERIC_TRANSFORMS: tuple[Callable[[Patching], None], ...] = (
    hybrid_kernels,
    deterministic_norms,
    packed_attention,
    lora,
    our_matmul,
    fused_kernels,
    storage_dtypes,
)
TRANSFORMS: tuple[Callable[[Build], None], ...] = (
    *NUMERIC_TRANSFORMS,
    last_layer,
    model_parallel,
    compile_layers,
    compute_dtype,
    local_shards,
    activation_checkpointing,
    fsdp,
)
