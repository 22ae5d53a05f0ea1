"""Tensor parallelism by the model's own plan. A layer's weights are DTensors, and it computes with their local parts.

So every operator, ours and the model's, sees plain tensors.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from nemo_rl_lite.model.transforms.patch import is_plain_linear
from nemo_rl_lite.parallel.dims import all_reduce_sum, all_to_all
from nemo_rl_lite.parallel.dtensor import local_weight, weights_seen_as
from nemo_rl_lite.utils.errors import InputError

_SPLIT_DIMENSION = {"colwise": 0, "colwise_gather_output": 0, "rowwise": 1, "rowwise_split_input": 1}
_WHOLE = ("replicated_with_grad_allreduce", "mla_kv_a_proj")  # as is whatever a plan does not name


def _base(module: nn.Module) -> Any:
    return getattr(module, "base_layer", module)  # under LoRA's wrapper


def read_plan(model: Any, layers: list[nn.Module]) -> tuple[dict[nn.Module, str], list[str]]:
    """Each linear's style, and the blocks that stay whole because the plan has another style for some part of them."""
    inside = {module for layer in layers for module in layer.modules()}
    styles: dict[str, str] = {}
    whole: set[str] = set()
    for name, part in (*model.named_modules(), *model.named_parameters()):
        style, block = model.tp_plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name)), name.rpartition(".")[0]
        if style is None or style in _WHOLE or model.get_submodule(block) not in inside:
            continue
        if style in _SPLIT_DIMENSION and isinstance(_base(part), nn.Linear) and is_plain_linear(_base(part)):
            styles[name] = style
        else:
            whole.add(block)
    plan = {model.get_submodule(name): s for name, s in styles.items() if name.rpartition(".")[0] not in whole}
    return plan, sorted({re.sub(r".*\.\d+\.", "", block) for block in whole})


def _split_linear(module: Any, style: str, mesh: DeviceMesh) -> dict[nn.Parameter, int]:
    """Adds the style's collectives, and returns the dimension along which each of the module's weights is split."""
    base, dimension, size, rank = _base(module), _SPLIT_DIMENSION[style], mesh.size(), mesh.get_local_rank()
    if (width := base.weight.shape[dimension]) % size:
        fitting = ", ".join(str(smaller) for smaller in range(1, size) if not width % smaller and not size % smaller)
        raise InputError(
            f"policy.dtensor_cfg.tensor_parallel_size={size} does not divide {width} features; {fitting} would"
        )
    if style == "rowwise_split_input":
        module.register_forward_pre_hook(lambda _, inputs: inputs[0].chunk(size, -1)[rank])
    if style == "colwise_gather_output":
        module.register_forward_hook(lambda _, __, y: all_to_all(y.expand(size, *y.shape), mesh, 0, -1)[0])
    if dimension == 1:
        module.register_forward_hook(lambda _, __, y: all_reduce_sum(y, mesh))
    adapter = getattr(module, "lora_A" if dimension else "lora_B", nn.Identity())
    own = [base.weight] if dimension else base.parameters()
    return dict.fromkeys((*own, *adapter.parameters()), dimension)


def split_layers(model: nn.Module, layers: list[nn.Module], mesh: DeviceMesh) -> set[nn.Module]:
    """Returns the linears whose outputs are added up over the ranks and that have a bias."""
    plan, _ = read_plan(model, layers)
    split = {w: d for module, style in plan.items() for w, d in _split_linear(module, style, mesh).items()}
    for module in (module for layer in layers for module in layer.modules()):
        for name, weight in list(module.named_parameters(recurse=False)):
            placement = Shard(split[weight]) if weight in split else Replicate()
            spread = distribute_tensor(weight.detach(), mesh, [placement], src_data_rank=None)
            module.register_parameter(name, nn.Parameter(spread, weight.requires_grad))
    return {_base(m) for m, style in plan.items() if _SPLIT_DIMENSION[style] and _base(m).bias is not None}


def on_local_parts(layer: nn.Module, summed: set[nn.Module], mesh: DeviceMesh) -> Callable[..., Any]:
    """The layer's present forward, with this rank's parts as its weights."""
    forward, modules, rank = layer.forward, list(layer.modules()), mesh.get_local_rank()

    def bias_once(weight: Tensor) -> Tensor:
        return weight * (rank == 0) if weight.dim() == 1 else weight

    @functools.wraps(forward)
    def local_forward(*arguments: Any, **options: Any) -> Any:
        with weights_seen_as(local_weight, modules), weights_seen_as(bias_once, summed.intersection(modules)):
            return forward(*arguments, **options)

    return local_forward
