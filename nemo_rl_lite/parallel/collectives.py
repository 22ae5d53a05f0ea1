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


def _all_to_all_rows(x: Tensor, mesh: DeviceMesh, sent: list[int], received: list[int]) -> Tensor:
    result = x.new_empty(sum(received), *x.shape[1:])
    dist.all_to_all_single(result, x.contiguous(), received, sent, group=mesh.get_group())
    return result


def _all_gather(x: Tensor, mesh: DeviceMesh, dimension: int) -> Tensor:
    own = x.movedim(dimension, 0).contiguous()
    whole = own.new_empty(mesh.size() * len(own), *own.shape[1:])
    dist.all_gather_single(whole, own, group=mesh.get_group())
    return whole.movedim(0, dimension).contiguous()


def _reduce_scatter(x: Tensor, mesh: DeviceMesh, dimension: int) -> Tensor:
    whole = x.movedim(dimension, 0).contiguous()
    own = whole.new_empty(len(whole) // mesh.size(), *whole.shape[1:])
    dist.reduce_scatter_single(own, whole, group=mesh.get_group())
    return own.movedim(0, dimension).contiguous()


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


@torch.compiler.disable
def all_to_all_rows(x: Tensor, mesh: DeviceMesh, sent: list[int], received: list[int]) -> Tensor:
    """Sends `sent[i]` of the rows to rank i, in order, and returns the `received[i]` that come from each."""
    there = functools.partial(_all_to_all_rows, mesh=mesh, sent=sent, received=received)
    back = functools.partial(_all_to_all_rows, mesh=mesh, sent=received, received=sent)
    return _Collective.apply(x, there, back)


@torch.compiler.disable
def all_gather(x: Tensor, mesh: DeviceMesh, dimension: int) -> Tensor:
    """Concatenates the ranks' tensors, which have one shape."""
    gather = functools.partial(_all_gather, mesh=mesh, dimension=dimension)
    scatter = functools.partial(_reduce_scatter, mesh=mesh, dimension=dimension)
    return _Collective.apply(x, gather, scatter)


@torch.compiler.disable
def reduce_scatter(x: Tensor, mesh: DeviceMesh, dimension: int) -> Tensor:
    """Sums over the ranks, and gives each its chunk of the sum."""
    gather = functools.partial(_all_gather, mesh=mesh, dimension=dimension)
    scatter = functools.partial(_reduce_scatter, mesh=mesh, dimension=dimension)
    return _Collective.apply(x, scatter, gather)
