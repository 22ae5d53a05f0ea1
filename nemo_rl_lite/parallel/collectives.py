"""Collectives that autograd can differentiate.

One rule holds along every mesh axis: a rank's gradient is a partial sum, and the partial sums add up to the whole. So
whatever several ranks compute alike, such as a norm under tensor parallelism, needs no collective of its own.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

_Exchange = Callable[[Tensor], Tensor]


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, in_forward: _Exchange, in_backward: _Exchange) -> Tensor:
        ctx.in_backward = in_backward
        return in_forward(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.in_backward(grads[0]), None, None


def _all_reduce(x: Tensor, mesh: DeviceMesh) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=mesh.get_group())
    return total


def _all_to_all(x: Tensor, mesh: DeviceMesh, split: int, join: int) -> Tensor:
    sent = torch.stack(x.chunk(mesh.size(), split)).contiguous()
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=mesh.get_group())
    return torch.cat(received.unbind(), join)


@torch.compiler.disable
def all_reduce_sum(x: Tensor, mesh: DeviceMesh, whole_gradient: bool = False) -> Tensor:
    """Sums over the ranks. `whole_gradient` is for a loss's input, whose gradient every rank has in full."""
    all_reduce = functools.partial(_all_reduce, mesh=mesh)
    return _Collective.apply(x, all_reduce, torch.clone if whole_gradient else all_reduce)


@torch.compiler.disable
def all_to_all(x: Tensor, mesh: DeviceMesh, split: int, join: int) -> Tensor:
    """Gives each rank its chunk of dimension `split` from all ranks, concatenated along dimension `join`."""
    there = functools.partial(_all_to_all, mesh=mesh, split=split, join=join)
    back = functools.partial(_all_to_all, mesh=mesh, split=join, join=split)
    return _Collective.apply(x, there, back)
