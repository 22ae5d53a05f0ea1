"""Checks each use of torch's private APIs against the installed torch."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from nemo_rl_lite.utils.compat import torch as torch_compat


@pytest.fixture
def last_of_four_ranks():
    """A 2 x 2 mesh whose collectives do nothing."""
    dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=4)
    yield init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    dist.destroy_process_group()


@pytest.fixture
def only_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_flatten_mesh(last_of_four_ranks):
    flat = torch_compat.flatten_mesh(last_of_four_ranks, "all")
    assert flat.mesh_dim_names == ("all",)
    assert flat.mesh.tolist() == [0, 1, 2, 3]


def test_placement_on_and_set_reduction_hook(last_of_four_ranks):
    linear, reduced = nn.Linear(4, 8), []
    on_inner = torch_compat.placement_on(last_of_four_ranks["inner"])
    world = torch_compat.flatten_mesh(last_of_four_ranks, "all")
    fully_shard(linear, mesh=world, shard_placement_fn=lambda weight: on_inner(1) if weight.dim() == 2 else None)
    assert (linear.weight.to_local().shape, linear.bias.to_local().shape) == ((8, 2), (2,))
    torch_compat.set_reduction_hook(linear, lambda gradient: reduced.append(gradient.numel()))
    linear(torch.ones(4)).sum().backward()
    assert sorted(reduced) == [2, 16]


def test_set_collective_timeout(only_rank):
    torch_compat.set_collective_timeout(only_rank, timedelta(seconds=123))
    assert only_rank.get_group()._get_backend(torch.device("cpu")).options._timeout == timedelta(seconds=123)


def test_shard_region(last_of_four_ranks):
    uneven = DTensor.from_local(torch.ones(2, 3), last_of_four_ranks, [Shard(0), Shard(1)], shape=(5, 6), stride=(6, 1))
    assert torch_compat.shard_region(uneven) == (slice(3, 5), slice(3, 6))


def test_parameter_table():
    linear = nn.Linear(2, 1, bias=False)
    torch_compat.parameter_table(linear)["weight"] = torch.tensor([[3.0, 4.0]])
    assert linear(torch.ones(2)).item() == 7


def test_convert_tensors():
    model = nn.Sequential(nn.BatchNorm1d(2))
    torch_compat.convert_tensors(model, torch.Tensor.double)
    assert {tensor.dtype for tensor in model.state_dict().values()} == {torch.float64}


def test_all_threads_profiler():
    with torch_compat.all_threads_profiler() as profiler:
        thread = threading.Thread(target=torch.cumsum, args=(torch.ones(2), 0))
        thread.start()
        thread.join()
    assert "aten::cumsum" in {event.name for event in profiler.events()}


def test_redistribution_logger():
    logger = torch_compat.redistribution_logger()
    assert sys.modules[logger.name].logger is logger


def test_mutation_count():
    tensor = torch.ones(2)
    before = torch_compat.mutation_count(tensor)
    tensor.add(1)
    assert torch_compat.mutation_count(tensor) == before
    tensor[:1].add_(1)
    assert torch_compat.mutation_count(tensor) > before


def test_a_failed_allocation_is_told_from_other_errors():
    with pytest.raises(RuntimeError) as too_large:
        torch.empty(1 << 50)
    with pytest.raises(RuntimeError) as negative:
        torch.empty(-1)
    assert torch_compat.is_out_of_memory(too_large.value)
    assert not torch_compat.is_out_of_memory(negative.value)
    assert not torch_compat.is_communication_error(too_large.value)


def test_a_collective_that_a_peer_never_joins_is_a_communication_error(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as pool:
        first, _peer = pool.map(lambda rank: dist.ProcessGroupGloo(store, rank, 2, timedelta(seconds=20)), range(2))
    options = dist.AllreduceOptions()
    options.timeout = timedelta(seconds=0.2)
    with pytest.raises(RuntimeError) as failure:
        first.allreduce([torch.ones(1)], options).wait()
    assert torch_compat.is_communication_error(failure.value)
