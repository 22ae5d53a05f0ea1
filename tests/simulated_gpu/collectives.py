"""Stands in for NCCL: with values gloo does its work, and in a dry run the other ranks do not exist."""

import functools
import warnings

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeWork
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_map

from tests.simulated_gpu import IS_DRY, cost
from tests.simulated_gpu.ledger import LEDGER
from tests.simulated_gpu.operators import on_host, tensors_in

# Each writes its first argument. The value is how often the largest tensor goes round the ring.
_COLLECTIVES = {"allreduce_": 2, "broadcast_": 1, "_allgather_base_": 1, "_reduce_scatter_base_": 1}
_COLLECTIVES |= {"alltoall_base_": 1, "allgather_into_tensor_coalesced_": 1}

_library = torch.library.Library("c10d", "IMPL")
_init_process_group = dist.init_process_group


def _run(name, /, *arguments):
    operator, tensors = getattr(torch.ops.c10d, name).default, tensors_in(arguments)
    group = next(value for value in arguments if isinstance(value, torch.ScriptObject))
    ranks = dist.ProcessGroup.unbox(group).size()
    LEDGER.traffic += _COLLECTIVES[name] * max(tensor.nbytes for tensor in tensors) * (ranks - 1) // ranks
    LEDGER.launch(name, tensors, tensors_in(arguments[0]), cost.of_kernel(0))
    if not IS_DRY:
        result = operator(*tree_map(on_host, arguments))
        dist.Work.unbox(result[1] if isinstance(result, tuple) else result).wait()
    done = FakeWork().boxed()
    return (arguments[0], done) if len(operator._schema.returns) == 2 else done


def _init(backend, rendezvous, timeout, world_size, rank):
    if IS_DRY:
        return _init_process_group("fake", store=FakeStore(), world_size=world_size, rank=rank)
    return _init_process_group(backend.replace("nccl", "gloo"), rendezvous, timeout, world_size, rank)


def install():
    dist.init_process_group = _init
    warnings.filterwarnings("ignore", "Set timeout is now only")
    with warnings.catch_warnings(action="ignore"):  # that torch's own kernels are replaced
        for name in _COLLECTIVES:
            _library.impl(name, functools.partial(_run, name), "CUDA")
