"""Tensor parallelism. A layer's weights are DTensors, but it computes with their local shards.

So every operator, ours and the model's, sees plain tensors.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from nemo_rl_lite.parallel.collectives import all_reduce_sum, all_to_all, reduce_scatter
from nemo_rl_lite.parallel.dtensor import local_weight, weights_seen_as
from nemo_rl_lite.parallel.sequence import TOKENS, blocks_of, split_sequence
from nemo_rl_lite.utils.errors import InputError

_OUTPUTS = 0
_INPUTS = 1
# The styles of transformers' plans that we implement, with the dimension of the weight that each splits.
SPLIT_DIMENSION = {
    "colwise": _OUTPUTS,
    "colwise_gather_output": _OUTPUTS,
    "rowwise": _INPUTS,
    "rowwise_split_input": _INPUTS,
}
Plan = dict[nn.Module, str]  # each linear's style


def base_linear(module: Any) -> Any:
    """Returns the linear under a LoRA wrapper, or the module itself."""
    return getattr(module, "base_layer", module)


def _check_divides(features: int, size: int) -> None:
    if features % size:
        fitting = [str(smaller) for smaller in range(1, size) if not features % smaller and not size % smaller]
        raise InputError(
            f"policy.dtensor_cfg.tensor_parallel_size={size} does not divide {features} features; "
            f"{', '.join(fitting)} would"
        )


def _add_collectives(module: nn.Module, style: str, mesh: DeviceMesh, scatters_tokens: bool) -> None:
    size = mesh.size()
    rank = mesh.get_local_rank()
    if style == "rowwise_split_input":
        module.register_forward_pre_hook(lambda _, inputs: inputs[0].chunk(size, -1)[rank])
    if style == "colwise_gather_output":
        module.register_forward_hook(lambda _, __, y: all_to_all(y.expand(size, *y.shape), mesh, 0, -1)[0])
    if scatters_tokens:
        module.register_forward_hook(lambda _, __, y: reduce_scatter(y, mesh, TOKENS))
    elif SPLIT_DIMENSION[style] == _INPUTS:
        module.register_forward_hook(lambda _, __, y: all_reduce_sum(y, mesh))


def _split_weights(module: nn.Module, dimension: int) -> list[nn.Parameter]:
    """Lists a linear's weights that have that dimension, those of a LoRA adapter included."""
    base = base_linear(module)
    own = [base.weight] if dimension == _INPUTS else list(base.parameters())
    adapter = getattr(module, "lora_A" if dimension == _INPUTS else "lora_B", nn.Identity())
    return [*own, *adapter.parameters()]


def _closing_linears(layers: list[nn.Module], plan: Plan) -> dict[nn.Module, nn.Module]:
    """Returns the row-wise linear that ends a block, for each block that has just one, as its own part."""
    closing = {}
    for block in (block for layer in layers for block in blocks_of(layer)):
        rowwise = [module for module in block.modules() if module in plan and SPLIT_DIMENSION[plan[module]] == _INPUTS]
        if len(rowwise) == 1 and rowwise[0] in block.children():
            closing[block] = rowwise[0]
    return closing


def split_layers(layers: list[nn.Module], plan: Plan, mesh: DeviceMesh, sequence_parallel: bool) -> set[nn.Module]:
    """Shards the plan's linears, and replicates all that is not split. Returns the row-wise linears with a bias."""
    closing = _closing_linears(layers, plan) if sequence_parallel else {}
    if sequence_parallel:
        split_sequence(layers, set(closing), mesh)
    dimensions: dict[nn.Parameter, int] = {}
    rowwise_with_bias = set()
    for linear, style in plan.items():
        base = base_linear(linear)
        dimension = SPLIT_DIMENSION[style]
        _check_divides(base.weight.shape[dimension], mesh.size())
        _add_collectives(linear, style, mesh, linear in closing.values())
        dimensions |= dict.fromkeys(_split_weights(linear, dimension), dimension)
        if dimension == _INPUTS and base.bias is not None:
            rowwise_with_bias.add(base)

    for module in [module for layer in layers for module in layer.modules()]:
        for name, weight in list(module.named_parameters(recurse=False)):
            if isinstance(weight, DTensor):  # split by expert
                continue
            placement = Shard(dimensions[weight]) if weight in dimensions else Replicate()
            distributed = distribute_tensor(weight.detach(), mesh, [placement], src_data_rank=None)
            module.register_parameter(name, nn.Parameter(distributed, weight.requires_grad))
    return rowwise_with_bias


def on_local_shards(layer: nn.Module, rowwise_with_bias: set[nn.Module], mesh: DeviceMesh) -> Callable[..., Any]:
    """Wraps the layer's forward, so that it computes with this rank's shards."""
    forward = layer.forward
    modules = list(layer.modules())
    biased = rowwise_with_bias.intersection(modules)
    is_first_rank = mesh.get_local_rank() == 0

    def bias_on_first_rank(weight: Tensor) -> Tensor:  # or the all-reduce would add it once for each rank
        return weight * is_first_rank if weight.dim() == 1 else weight

    @functools.wraps(forward)
    def local_forward(*arguments: Any, **options: Any) -> Any:
        with weights_seen_as(local_weight, modules), weights_seen_as(bias_on_first_rank, biased):
            return forward(*arguments, **options)

    return local_forward
