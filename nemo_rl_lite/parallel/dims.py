"""The ranks as one mesh of data x context x tensor parallelism, and which sizes a model allows.

One rule holds along every axis: a rank's gradient is a share, and the shares add up to the whole. So whatever several
ranks compute alike, such as a norm under tensor parallelism, needs no collective of its own.
"""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.distributed_c10d import _set_pg_timeout
from transformers import PreTrainedConfig

from nemo_rl_lite.config.schema import DTensorConfig
from nemo_rl_lite.utils.errors import InputError

# The driver's deadline comes first, since it can name the rank that the others wait for.
COLLECTIVE_TIMEOUT = timedelta(days=7)


class ParallelDims:
    """Ranks that differ only in `tp` are neighbours, then those that differ in `cp`, so both stay within a node."""

    def __init__(self, device_type: str, cp: int, tp: int) -> None:
        sizes = dist.get_world_size() // (cp * tp), cp, tp
        mesh = init_device_mesh(device_type, sizes, mesh_dim_names=("dp", "cp", "tp"))
        self.device = torch.device("cuda:0" if device_type == "cuda" else "cpu")
        self.dp, self.cp, self.tp = mesh["dp"], mesh["cp"], mesh["tp"]
        self.world = mesh._flatten("everyone")
        self.fsdp = mesh["dp", "cp"]._flatten("shards")  # over which FSDP spreads a layer
        self.model_parallel = mesh["cp", "tp"]._flatten("replica")  # the ranks that work on the same packs
        for part in (self.dp, self.cp, self.tp, self.world, self.fsdp, self.model_parallel):
            _set_pg_timeout(COLLECTIVE_TIMEOUT, part.get_group())

    def __str__(self) -> str:
        return f"{self.dp.size()} data x {self.cp.size()} context x {self.tp.size()} tensor parallel"


def check_sizes(config: DTensorConfig, model: PreTrainedConfig, workers_per_node: int) -> None:
    """Refuses a layout that does not divide the workers or the model, and lists those that would."""
    text = model.get_text_config()
    heads = getattr(text, "num_attention_heads", None) or 1
    widths = {"key-value heads": getattr(text, "num_key_value_heads", None) or heads}
    if isinstance(width := getattr(text, "intermediate_size", None), int):
        widths["MLP features"] = width

    def problem(tp: int, cp: int) -> str | None:
        if tp > 1 and not text.base_model_tp_plan:
            return f"transformers has no tensor-parallel plan for {model.model_type}"
        wholes = {"worker(s) on a node": workers_per_node, "attention heads": heads}
        parts = [(tp * cp, size, what) for what, size in wholes.items()] + [(tp, s, w) for w, s in widths.items()]
        return next((f"{part} does not divide {size} {what}" for part, size, what in parts if size % part), None)

    if found := problem(tp := config.tensor_parallel_size, cp := config.context_parallel_size):
        sizes = range(1, workers_per_node + 1)
        fitting = ", ".join(f"{t} x {c}" for t in sizes for c in sizes if not problem(t, c))
        raise InputError(
            f"policy.dtensor_cfg: tensor_parallel_size x context_parallel_size is {tp} x {cp}, but {found}. "
            f"These sizes fit the model and the workers: {fitting}"
        )


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.back = back
        return there(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.back(grads[0]), None, None


def _added(x: Tensor, mesh: DeviceMesh) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=mesh.get_group())
    return total


def _exchanged(x: Tensor, mesh: DeviceMesh, split: int, join: int) -> Tensor:
    sent = torch.stack(x.chunk(mesh.size(), split)).contiguous()
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=mesh.get_group())
    return torch.cat(received.unbind(), join)


@torch.compiler.disable
def all_reduce_sum(x: Tensor, mesh: DeviceMesh, whole_gradient: bool = False) -> Tensor:
    """The sum over the ranks. `whole_gradient` is for a loss, whose gradient every rank has all of."""
    added = functools.partial(_added, mesh=mesh)
    return _Collective.apply(x, added, torch.clone if whole_gradient else added)


@torch.compiler.disable
def all_to_all(x: Tensor, mesh: DeviceMesh, split: int, join: int) -> Tensor:
    """Each rank gets its part of dimension `split`, from all ranks, laid along dimension `join`."""
    return _Collective.apply(x, lambda t: _exchanged(t, mesh, split, join), lambda t: _exchanged(t, mesh, join, split))
