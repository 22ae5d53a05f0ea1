"""Fully sharded data parallelism, with FSDP2."""

from collections.abc import Collection
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from nemo_rl_lite.config.schema import PolicyConfig
from nemo_rl_lite.parallel.dtensor import local
from nemo_rl_lite.utils.compat.torch import convert_tensors, placement_on


def needs_fsdp(config: PolicyConfig, workers: int, offloaded: bool) -> bool:
    """Tells whether to use FSDP, which on one worker would only copy each weight and gradient at every pass."""
    rounds_gradients = config.precision == "float32" and config.grad_reduce_dtype != "float32"
    return workers > 1 or offloaded or rounds_gradients


def _sharded_dimension(weight: Tensor, ranks: int) -> int:
    """Returns 0, unless only the next dimension divides evenly, as where a rank owns fewer experts than `ranks`."""
    shape = local(weight).shape
    return int(len(shape) == 3 and shape[0] % ranks != 0 and shape[1] % ranks == 0)


def shard_module(
    module: nn.Module,
    mesh: DeviceMesh,
    compute: torch.dtype,
    reduce: torch.dtype,
    offload: bool,
    apart: tuple[Collection[Tensor], DeviceMesh],
) -> None:
    """Shards the module's weights that FSDP has not sharded yet. Those `apart` are sharded over a mesh of their own."""
    weights_apart, other_mesh = apart
    on_other_mesh: Any = placement_on(other_mesh) if weights_apart else None

    def place(weight: Tensor) -> Any:
        return on_other_mesh(_sharded_dimension(weight, other_mesh.size())) if weight in weights_apart else None

    precision = MixedPrecisionPolicy(param_dtype=compute, reduce_dtype=reduce, cast_forward_inputs=False)
    offloading = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda") if offload else OffloadPolicy()
    fully_shard(
        module,
        mesh=mesh,
        mp_policy=precision,
        offload_policy=offloading,
        shard_placement_fn=place if weights_apart else None,
    )
    # Losses are already divided by the global batch, so the ranks' gradients are summed, not averaged.
    sharded = cast(FSDPModule, module)
    sharded.set_gradient_divide_factor(1.0)
    sharded.set_force_sum_reduction_for_comms(True)


def release(root: nn.Module) -> None:
    """Frees what FSDP keeps for a backward pass, after forward passes that have none."""
    if isinstance(root, FSDPModule):
        root.reshard()
        if hasattr(root, "reset_iter_state"):  # without it, older torch keeps a few bytes a layer and forward
            root.reset_iter_state()


def move(root: nn.Module, device: torch.device) -> None:
    """Moves the weights between the GPU and pinned host memory. They stay the same objects."""

    def moved(tensor: Tensor) -> Tensor:
        copy = tensor.to(device, non_blocking=True)  # which is what pins it
        torch.cuda.current_stream().synchronize()  # FSDP reads an uneven shard at once, to pad it
        return copy

    convert_tensors(root, moved)
