"""Runs the fused experts of a mixture (MoE) on grouped matmuls, here or on the ranks that own them."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl_lite.model.transforms.patch import replace_forward
from nemo_rl_lite.ops.grouped_linear import Grouping, count_groups, grouped_linear, grouped_obstacle
from nemo_rl_lite.parallel.collectives import all_reduce_sum
from nemo_rl_lite.parallel.dims import ParallelDims
from nemo_rl_lite.parallel.expert import run_on_owners
from nemo_rl_lite.utils.compat.transformers_experts import apply_gate

_INTERFACE = ("has_gate", "has_bias", "is_transposed")  # what transformers' `use_experts_implementation` sets


def find_experts(model: nn.Module) -> dict[str, Any]:
    """Returns the modules that each hold all of a layer's experts, by name."""
    return {name: module for name, module in model.named_modules() if all(hasattr(module, key) for key in _INTERFACE)}


def projections(experts: Any) -> tuple[str, str]:
    """Returns the names of the experts' two weights."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def matrices_of(experts: Any, projection: str) -> Tensor:
    """Returns a weight as (experts, outputs, inputs)."""
    weight = getattr(experts, projection)
    return weight.mT if experts.is_transposed else weight


def adapter_names(projection: str) -> tuple[str, str]:
    """Returns the names of LoRA's factors of a weight: (experts, rank, inputs) and (experts, outputs, rank)."""
    return f"lora_A_{projection}", f"lora_B_{projection}"


def _project(experts: Any, projection: str, x: Tensor, counts: Tensor) -> Tensor:
    bias = getattr(experts, f"{projection}_bias") if experts.has_bias else None
    y = grouped_linear(x, matrices_of(experts, projection), bias, counts)
    if not hasattr(experts, "adapter_scale"):
        return y
    down, up = (getattr(experts, name) for name in adapter_names(projection))
    narrow = grouped_linear(x, down, None, counts) * experts.adapter_scale
    return y + grouped_linear(narrow, up, None, counts)


def _run_own(experts: Any, x: Tensor, counts: Tensor) -> Tensor:
    up, down = projections(experts)
    x = _project(experts, up, x, counts)
    x = apply_gate(experts, x) if experts.has_gate else experts.act_fn(x)
    return _project(experts, down, x, counts)


def _mix(experts: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    grouping = Grouping(chosen)
    counts = count_groups(chosen, experts.total)
    run = functools.partial(_run_own, experts)
    if experts.dims is not None and experts.dims.ep.size() > 1:
        run = functools.partial(run_on_owners, run, mesh=experts.dims.ep)
    y = run(grouping.sort(x), counts)
    y = grouping.unsort(y).unflatten(0, chosen.shape)
    return (y * weights[..., None]).sum(1).to(x.dtype)


@torch.compiler.disable  # the groups' sizes depend on the data
def _forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Maps (tokens, features) to the weighted sum of each token's experts, which are given as (tokens, k)."""
    if self.dims is None or self.dims.tp.size() == 1:
        return _mix(self, hidden_states, top_k_index, top_k_weights)
    # Tensor-parallel ranks hold the same tokens, so each takes its share.
    tp = self.dims.tp
    tokens = len(hidden_states)
    start = tokens * tp.get_local_rank() // tp.size()
    stop = tokens * (tp.get_local_rank() + 1) // tp.size()
    y = _mix(self, hidden_states[start:stop], top_k_index[start:stop], top_k_weights[start:stop])
    return all_reduce_sum(F.pad(y, (0, 0, start, tokens - stop)), tp)


def patch_experts(model: nn.Module) -> None:
    for experts in find_experts(model).values():
        experts.total = len(experts.down_proj)
        experts.dims = None  # until the model is split
        replace_forward(experts, _forward)


def describe_experts(model: nn.Module, dims: ParallelDims, dtype: torch.dtype) -> str:
    """Says where and how the experts run."""
    layers = list(find_experts(model).values())
    first = layers[0]
    owners = f"{first.total // dims.ep.size()} on each of {dims.ep.size()} workers"
    where = owners if dims.ep.size() > 1 else "all on each worker (see expert_parallel_size)"
    shapes = [weight.shape for weight in first.parameters() if weight.dim() == 3]
    obstacles = [grouped_obstacle(dims.device, dtype, shape) for shape in shapes]
    obstacle = next(filter(None, obstacles), None)
    kernel = f"a matmul for each expert, since {obstacle}" if obstacle else "grouped matmuls"
    return f"{first.total} in each of {len(layers)} layer(s), {where}; {kernel}"
