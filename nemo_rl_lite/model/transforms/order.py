"""The transforms that turn an empty stock model into the one that trains, in the order that they are applied.

Each later wrapper of a layer's forward goes around the earlier ones. FP8 comes after all of them, in `Loader`,
since a model and its reference share its scales.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.model.routing.routers import Routers
from nemo_rl_lite.model.score import add_score
from nemo_rl_lite.model.transforms.attention import set_attention
from nemo_rl_lite.model.transforms.build import Build, Patching
from nemo_rl_lite.model.transforms.experts import describe_experts, find_experts, patch_experts
from nemo_rl_lite.model.transforms.fuse import fuse_blocks, patch_activations
from nemo_rl_lite.model.transforms.hybrid import keep_gpu_kernels_to_gpus
from nemo_rl_lite.model.transforms.last_layer import skip_unread_tokens
from nemo_rl_lite.model.transforms.linears import patch_linears
from nemo_rl_lite.model.transforms.lora import choose_trained
from nemo_rl_lite.model.transforms.norms import patch_norms
from nemo_rl_lite.model.transforms.sharding import (
    expert_parallel,
    fsdp,
    local_shards,
    model_parallel,
    vocabulary_parallel,
)
from nemo_rl_lite.ops.backends import cpu
from nemo_rl_lite.parallel.dtensor import weights_seen_as
from nemo_rl_lite.utils.errors import InputError


def hybrid_kernels(build: Patching) -> None:
    keep_gpu_kernels_to_gpus(build.lm.model)


def deterministic_norms(build: Patching) -> None:
    patch_norms(build.lm.model)


def packed_attention(build: Patching) -> None:
    set_attention(build.lm.model, build.attention)


def grouped_experts(build: Patching) -> None:
    patch_experts(build.lm.model)


def lora(build: Patching) -> None:
    build.adapters = choose_trained(build.lm, build.config, build.seed, build.device)


def reward_score(build: Patching) -> None:
    if build.score_config is not None:
        add_score(build.lm.model, build.score_config)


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
    if build.config.dtensor_cfg.sequence_parallel:
        build.skipping_obstacle = "sequence parallelism gives each rank an equal share of the tokens"
    if build.config.router_aux_loss_coef:
        build.skipping_obstacle = "the auxiliary loss counts them all"
    if build.skipping_obstacle is None:
        skip_unread_tokens(build.lm)


def routers(build: Build) -> None:
    lm = build.lm
    coefficient = build.config.router_aux_loss_coef
    if not find_experts(lm):
        return
    if coefficient and not lm.shares_prompts:
        raise InputError("policy.router_aux_loss_coef needs a model that can be packed, and this one cannot")
    lm.routers = Routers(lm.model, build.dims, coefficient, lm.skipping_modules)
    lm.notes.append(f"Experts: {describe_experts(lm, build.dims, build.dtypes.compute)}")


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


NUMERIC_TRANSFORMS: tuple[Callable[[Patching], None], ...] = (
    hybrid_kernels,
    deterministic_norms,
    packed_attention,
    grouped_experts,
    lora,
    reward_score,
    our_matmul,
    fused_kernels,
    storage_dtypes,
)
TRANSFORMS: tuple[Callable[[Build], None], ...] = (
    *NUMERIC_TRANSFORMS,
    last_layer,
    routers,
    expert_parallel,
    model_parallel,
    vocabulary_parallel,
    compile_layers,
    compute_dtype,
    local_shards,
    activation_checkpointing,
    fsdp,
)
