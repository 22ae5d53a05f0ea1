"""Sequence parallelism: between a layer's blocks, each tensor-parallel rank holds only its share of the tokens.

A block gathers the tokens, and its closing all-reduce becomes a reduce-scatter. Norms, residual sums and the input that
a recomputed layer keeps are then split too.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from nemo_rl_lite.parallel.collectives import all_gather

TOKENS = -2  # the dimension
_Change = Callable[[Tensor], Tensor]


def _change_input(change: _Change, _: nn.Module, arguments: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    if arguments:
        return (change(arguments[0]), *arguments[1:]), options
    return arguments, options | {"hidden_states": change(options["hidden_states"])}


def _change_output(change: _Change, _: nn.Module, __: Any, output: Any) -> Any:
    return change(output) if isinstance(output, Tensor) else (change(output[0]), *output[1:])


def blocks_of(layer: nn.Module) -> list[nn.Module]:
    """Returns the layer's parts that hold a matrix, such as its attention and its MLP."""
    return [child for child in layer.children() if any(weight.dim() > 1 for weight in child.parameters())]


def split_sequence(layers: list[nn.Module], scattering: set[nn.Module], mesh: DeviceMesh) -> None:
    """Splits the tokens from the first layer's input to the last one's output. `scattering` blocks split their own."""
    gather = functools.partial(all_gather, mesh=mesh, dimension=TOKENS)

    def keep_own(x: Tensor) -> Tensor:
        return x.chunk(mesh.size(), TOKENS)[mesh.get_local_rank()].clone()  # a view would keep all of x

    for block in (block for layer in layers for block in blocks_of(layer)):
        block.register_forward_pre_hook(functools.partial(_change_input, gather), with_kwargs=True)
        if block not in scattering:
            block.register_forward_hook(functools.partial(_change_output, keep_own))
    layers[0].register_forward_pre_hook(functools.partial(_change_input, keep_own), with_kwargs=True)
    layers[-1].register_forward_hook(functools.partial(_change_output, gather))
