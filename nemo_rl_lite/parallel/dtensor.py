"""Access to a rank's own shard of a DTensor weight."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial

from nemo_rl_lite.utils.compat.torch import parameter_table


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's shard, or a plain tensor as it is."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def gathered(tensor: Any, dtype: torch.dtype) -> Tensor:
    """Returns a whole weight in this dtype, on the mesh's device. Every rank must call this."""
    if not isinstance(tensor, DTensor):
        return tensor.to(dtype)
    sharded: Any = tensor.to(tensor.device_mesh.device_type)  # it may be offloaded
    if sharded.device_mesh.size() == 1:
        return sharded.to_local().to(dtype)
    return sharded.to(dtype).full_tensor()


def local_weight(weight: Tensor) -> Tensor:
    """Returns the shard to compute with. It requires a gradient in either grad mode, which picks a matmul's kernel."""
    if not isinstance(weight, DTensor):
        return weight
    grad_placements = [Partial() if placement.is_replicate() else placement for placement in weight.placements]
    with torch.enable_grad():
        return weight.to_local(grad_placements=grad_placements)


def is_first_copy(tensor: Tensor) -> bool:
    """Tells whether this rank is the one that counts and saves a shard that several ranks hold."""
    if not isinstance(tensor, DTensor):
        return True
    replicated_axes = [axis for axis, placement in enumerate(tensor.placements) if placement.is_replicate()]
    return all(tensor.device_mesh.get_local_rank(axis) == 0 for axis in replicated_axes)


@contextmanager
def weights_seen_as(convert: Callable[[Any], Tensor], modules: Iterable[nn.Module]) -> Iterator[None]:
    """Makes the modules compute with `convert(weight)` in place of each of their own weights."""
    with ExitStack() as undo:
        for module in modules:
            weights = parameter_table(module)
            undo.callback(weights.update, dict(weights))
            weights.update({name: convert(weight) for name, weight in weights.items() if weight is not None})
        yield
