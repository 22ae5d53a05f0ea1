"""What the layers that mix tokens share: the pack that is running, and how context parallelism divides their work."""

import math
from contextvars import ContextVar
from typing import NamedTuple

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from nemo_rl_lite.batch import Segment
from nemo_rl_lite.ops.attention.paged import AttentionLayer
from nemo_rl_lite.parallel.collectives import all_to_all


class RunningPack(NamedTuple):
    segments: tuple[Segment, ...]
    context_mesh: DeviceMesh | None
    flash_obstacle: str | None
    read_tokens: Tensor | None


running_pack: ContextVar[RunningPack] = ContextVar("running_pack")
recorded_layers: ContextVar[list[AttentionLayer]] = ContextVar("recorded_layers")


def record(module: nn.Module, layer: AttentionLayer) -> None:
    """Notes which kernel a layer ran, for the start-up message and for the exact sampler's check."""
    vars(module)["attention_kernel"] = layer.kernel
    recorded_layers.get([]).append(layer)


def repeat_heads(x: Tensor, mesh: DeviceMesh | None) -> Tensor:
    """Repeats shared heads, (tokens, heads, width), until they divide evenly among the ranks."""
    if mesh is None:
        return x
    heads = x.shape[1]
    return x.repeat_interleave(math.lcm(heads, mesh.size()) // heads, dim=1)


def all_tokens(x: Tensor, mesh: DeviceMesh | None) -> Tensor:
    """Trades a rank's tokens of all heads for all tokens of its heads, as Ulysses does. x: (tokens, heads, ...)."""
    if mesh is None:
        return x
    if x.shape[1] % mesh.size():
        raise ValueError(f"{mesh.size()} does not divide a layer's {x.shape[1]} heads or channels")
    return all_to_all(x, mesh, split=1, join=0)


def own_tokens(x: Tensor, mesh: DeviceMesh | None) -> Tensor:
    """Undoes `all_tokens`."""
    return x if mesh is None else all_to_all(x, mesh, split=0, join=1)


def own_part(weight: Tensor, mesh: DeviceMesh | None) -> Tensor:
    """Returns the rows of a weight, (heads, ...), for the heads that `all_tokens` gives this rank."""
    return weight if mesh is None else weight.chunk(mesh.size())[mesh.get_local_rank()]
