"""torch's private APIs that the model and the workers use. Tested with the versions that pyproject.toml allows."""

import logging
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import DistError
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import _set_pg_timeout
from torch.distributed.tensor import Shard
from torch.profiler import _ExperimentalConfig, profile


def flatten_mesh(mesh: DeviceMesh, name: str) -> DeviceMesh:
    """Merges a mesh's axes into one. DeviceMesh has no public way to."""
    return mesh._flatten(name)


def set_collective_timeout(mesh: DeviceMesh, timeout: timedelta) -> None:
    """Sets the timeout of a mesh's process group, which does not inherit the default group's."""
    _set_pg_timeout(timeout, mesh.get_group())


def shard_region(tensor: Any) -> tuple[slice, ...]:
    """Returns where this rank's shard of a DTensor lies in the whole. Only the checkpoint protocol exposes that."""
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))


def placement_on(mesh: DeviceMesh) -> Callable[[int], Any]:
    """Returns what maps a dimension to an answer of FSDP's `shard_placement_fn`, for a weight on another mesh.

    `fully_shard` documents that answer's class, but exports it only from a private module.
    """
    from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, ShardPlacementResult

    info = FSDPMeshInfo(mesh, shard_mesh_dim=0)
    return lambda dimension: ShardPlacementResult(Shard(dimension), info)


def set_reduction_hook(module: Any, hook: Callable[[Tensor], None] | None) -> None:
    """Does what FSDP's `set_all_reduce_hook` does, which refuses a module whose weights are on two meshes."""
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    for group in filter(None, groups):  # older torch has one group or none
        group._all_reduce_hook = hook


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """Returns a module's live table of parameters. Unlike `setattr`, it accepts any tensor."""
    return module._parameters


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Converts every parameter and buffer in place, as `Module.to` does. FSDP overrides this to repad its shards."""
    module._apply(convert)


def all_threads_profiler() -> profile:
    """Returns a profiler that also records other threads, such as the one that runs a Ray actor's next call."""
    return profile(experimental_config=_ExperimentalConfig(profile_all_threads=True))


def redistribution_logger() -> logging.Logger:
    """Returns the logger that warns each time a DTensor is gathered over two mesh axes."""
    return logging.getLogger("torch.distributed.tensor._redistribute")


def mutation_count(tensor: Tensor) -> int:
    """Returns a counter that grows with each in-place change to a tensor. The public way is to compare with a copy."""
    return tensor._version


def is_out_of_memory(error: BaseException) -> bool:
    """Tells whether an allocation failed. This also matches text, since on a CPU torch raises a plain RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def is_communication_error(error: BaseException) -> bool:
    """Tells whether a collective failed.

    This also matches text: gloo raises a plain RuntimeError, and vLLM passes on only the message of NCCL's error.
    """
    return isinstance(error, DistError) or any(library in str(error) for library in ("gloo", "NCCL"))
