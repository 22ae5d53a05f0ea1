"""A rank's own part of a sharded weight."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_weight(weight: DTensor) -> Tensor:
    """To compute with. It requires a gradient in either grad mode, since torch picks a product's kernel by that."""
    with torch.enable_grad():
        return weight.to_local(grad_placements=[Partial() if p.is_replicate() else p for p in weight.placements])


def region(tensor: Any) -> tuple[slice, ...]:
    """Where this rank's part lies in the whole."""
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))


def is_first_copy(tensor: Tensor) -> bool:
    """Of a part that several tensor-parallel ranks hold, just one is counted and saved."""
    placements = tensor.placements if isinstance(tensor, DTensor) else ()
    return not any(p.is_replicate() and tensor.device_mesh.get_local_rank(axis) for axis, p in enumerate(placements))  # type: ignore[attr-defined]


@contextmanager
def weights_seen_as(convert: Callable[[Any], Tensor], modules: Iterable[nn.Module]) -> Iterator[None]:
    """For a while, the modules compute with `convert(weight)` in place of each of their own weights."""
    with ExitStack() as undo:
        for module in modules:
            weights: dict[str, Any] = module._parameters
            undo.callback(weights.update, dict(weights))
            weights.update({name: convert(weight) for name, weight in weights.items() if weight is not None})
        yield
