"""Gives a LogprobModel its dtypes and shards it: by tensor parallelism first, then with FSDP2."""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.utils.checkpoint import checkpoint

from nemo_rl_lite.config.schema import PolicyConfig, Precision
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.parallel.dims import ParallelDims
from nemo_rl_lite.parallel.dtensor import local_weight, weights_seen_as
from nemo_rl_lite.parallel.tensor import on_local_parts, split_layers


@dataclass(frozen=True)
class Dtypes:
    layers: torch.dtype  # as stored; embeddings, the final norm and the head are stored in fp32
    compute: torch.dtype


DTYPES: dict[Precision, Dtypes] = {
    "float32": Dtypes(torch.float32, torch.float32),
    "bfloat16-mixed": Dtypes(torch.float32, torch.bfloat16),
    "bfloat16": Dtypes(torch.bfloat16, torch.bfloat16),
}


def _outermost_list_items(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList) and not any(isinstance(item, nn.ModuleList) for item in module):
        return list(module)
    return [item for child in module.children() for item in _outermost_list_items(child)]


def find_layers(scorer: LogprobModel) -> list[nn.Module]:
    """The repeated blocks. One that shares a weight stays with the root, since tied weights must be in one group."""
    uses = Counter(parameter for _, parameter in scorer.named_parameters(remove_duplicate=False))
    return [layer for layer in _outermost_list_items(scorer) if {uses[p] for p in layer.parameters()} == {1}]


def _keep_whole(scorer: LogprobModel, layout: ParallelDims) -> set[nn.Module]:
    """The weights are DTensors even so, for the optimizer, checkpoints and refits to meet one kind."""
    spread = {
        w: nn.Parameter(DTensor.from_local(w.data, layout.world, [Shard(0)]), w.requires_grad)
        for w in scorer.parameters()
    }
    for module in scorer.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            module.register_parameter(name, spread[weight])

    def local_forward(*arguments: Any) -> Any:
        with weights_seen_as(local_weight, scorer.outside_layers):
            return LogprobModel.forward(scorer, *arguments)

    vars(scorer)["forward"] = local_forward
    return set()


def _in_compute_dtype(layer: nn.Module, scorer: LogprobModel) -> Callable[..., Any]:
    """The layer's present forward, with weights that FSDP has not cast already brought to the compute dtype."""
    forward, modules = layer.forward, list(layer.modules())

    @functools.wraps(forward)
    def cast_forward(*arguments: Any, **options: Any) -> Any:
        with weights_seen_as(scorer.as_computed, modules):
            return forward(*arguments, **options)

    return cast_forward


def _recomputed_if_needed(layer: nn.Module, index: int, scorer: LogprobModel) -> Callable[..., Any]:
    """The first layers are the ones to recompute: when their turn comes, the others' activations are gone."""
    forward = layer.forward

    @functools.wraps(forward)
    def choosing_forward(*arguments: Any, **options: Any) -> Any:
        if index < scorer.recomputed_layers:
            return checkpoint(forward, *arguments, use_reentrant=False, **options)
        return forward(*arguments, **options)

    return choosing_forward


def needs_fsdp(config: PolicyConfig, workers: int, on_gpu: bool, offloaded: bool) -> bool:
    """For one worker, FSDP would copy each weight and gradient at every pass.

    A CPU still has it cast them, since it frees a layer's bf16 weights after use, and its copies cost little there.
    """
    compute = DTYPES[config.precision].compute
    if workers > 1 or offloaded:
        return True
    return config.grad_reduce_dtype != "float32" if compute == torch.float32 else not on_gpu


def shard(scorer: LogprobModel, config: PolicyConfig, dtypes: Dtypes, layout: ParallelDims, offloaded: bool) -> None:
    """Each layer is a group. All else is the root's, which is spread over all ranks, in fp32 in every precision."""
    layers = find_layers(scorer)
    in_layers = {module for layer in layers for module in layer.modules()}
    scorer.compute = scorer.rounding = dtypes.compute
    scorer.layout = layout
    scorer.outside_layers = [module for module in scorer.model.modules() if module not in in_layers]
    for module in scorer.modules():
        for parameter in module.parameters(recurse=False):  # not buffers: RoPE's frequencies must stay fp32
            parameter.data = parameter.data.to(dtypes.layers if module in in_layers else torch.float32).contiguous()

    is_whole = not needs_fsdp(config, layout.world.size(), layout.device.type == "cuda", offloaded)
    summed = split_layers(scorer.model, layers, layout.tp) if layout.tp.size() > 1 else None
    if is_whole:
        summed = _keep_whole(scorer, layout)
    for index, layer in enumerate(layers):
        if config.compile:
            layer.forward = torch.compile(layer.forward, dynamic=True)
        layer.forward = _in_compute_dtype(layer, scorer)
        if summed is not None:
            layer.forward = on_local_parts(layer, summed, layout.tp)
        if config.dtensor_cfg.activation_checkpointing:
            layer.forward = _recomputed_if_needed(layer, index, scorer)

    if is_whole:
        return

    offload = CPUOffloadPolicy(pin_memory=layout.device.type == "cuda") if offloaded else OffloadPolicy()
    for module in (*layers, scorer):
        kinds = (torch.float32,) * 2 if module is scorer else (dtypes.compute, getattr(torch, config.grad_reduce_dtype))
        precision = MixedPrecisionPolicy(param_dtype=kinds[0], reduce_dtype=kinds[1], cast_forward_inputs=False)
        mesh = layout.world if module is scorer else layout.fsdp
        fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload)
        # Losses are already divided by the global batch, so the ranks' gradients are summed, not averaged.
        cast(FSDPModule, module).set_gradient_divide_factor(1.0)
        cast(FSDPModule, module).set_force_sum_reduction_for_comms(True)


def release(scorer: LogprobModel) -> None:
    """Frees what FSDP keeps for a backward pass, after forward passes that have none."""
    if isinstance(scorer, FSDPModule):
        scorer.reshard()
        if hasattr(scorer, "reset_iter_state"):  # without it, older torch keeps a few bytes a layer and forward
            scorer.reset_iter_state()


def move(scorer: LogprobModel, device: torch.device) -> None:
    """Moves the weights between the GPU and pinned host memory. They stay the same objects."""

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        copy = tensor.to(device, non_blocking=True)  # which is what pins it
        torch.cuda.current_stream().synchronize()  # FSDP reads an uneven shard at once, to pad it
        return copy

    scorer._apply(moved)
