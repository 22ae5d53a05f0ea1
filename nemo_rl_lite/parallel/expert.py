"""Expert parallelism: each rank owns some of a layer's experts, and tokens travel to theirs and back."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from nemo_rl_lite.ops.grouped_linear import Grouping
from nemo_rl_lite.parallel.collectives import all_to_all_rows

Experts = Callable[[Tensor, Tensor], Tensor]  # takes rows in the order of their experts, and how many each has


def split_experts(module: nn.Module, mesh: DeviceMesh) -> None:
    """Shards the module's own weights, whose first dimension is the expert."""
    for name, weight in list(module.named_parameters(recurse=False)):
        distributed = distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None)
        module.register_parameter(name, nn.Parameter(distributed, weight.requires_grad))


def rows_by_rank(sent: Tensor, received: Tensor) -> list[list[int]]:
    """Returns how many rows go to each rank, and come from each. The host waits for this, once a layer."""
    return torch.stack([sent.sum(1), received.sum(1)]).tolist()


def run_on_owners(own_experts: Experts, x: Tensor, counts: Tensor, mesh: DeviceMesh) -> Tensor:
    """Runs each row on the rank that owns its expert. Every rank of the mesh must call this.

    x: (rows, features), in the order of their experts. counts: (experts,).
    """
    sent = counts.view(mesh.size(), -1)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=mesh.get_group())
    sent_rows, received_rows = rows_by_rank(sent, received)

    x = all_to_all_rows(x, mesh, sent_rows, received_rows)
    # They arrive rank by rank, and the matmuls take them expert by expert.
    experts = torch.repeat_interleave(received.flatten(), output_size=len(x)) % received.shape[1]
    grouping = Grouping(experts[:, None])
    y = own_experts(grouping.sort(x), received.sum(0))
    return all_to_all_rows(grouping.unsort(y), mesh, received_rows, sent_rows)


def largest(value: int, mesh: DeviceMesh) -> int:
    """Returns the largest of the ranks' values. It travels between hosts, so that no GPU is waited for."""
    values = torch.tensor([value])
    dist.all_reduce(values, dist.ReduceOp.MAX, group=mesh.get_group())
    return int(values)
