"""Makes Gated DeltaNet and Mamba 2 layers follow a pack's segments.

A layer keeps its stock forward, which mixes tokens only in a convolution and a scan. Those are globals of the model's
file, and get all of the layer's keyword arguments. We wrap them, so that ours run if a pack is among the arguments.
The pack reaches the layer in place of its padding mask, so a recomputed layer still knows it.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from nemo_rl_lite.model.transforms.hybrid import keep_gpu_kernels_to_gpus
from nemo_rl_lite.model.transforms.patch import replace_forward
from nemo_rl_lite.model.transforms.running import all_tokens, own_part, own_tokens, record, repeat_heads, running_pack
from nemo_rl_lite.ops import recurrence
from nemo_rl_lite.ops.attention.paged import AttentionLayer
from nemo_rl_lite.ops.recurrence.tree import Tree
from nemo_rl_lite.utils.compat.recurrent import (
    DELTA_RULE,
    MAMBA2_SCAN,
    RECURRENT_CONVOLUTION,
    RECURRENT_MASK,
    globals_called,
)


class RecurrentPackMask:
    """Stands in for the recurrent layers' padding mask."""

    def __init__(self, tree: Tree, context_mesh: DeviceMesh | None) -> None:
        self.tree = tree
        self.context_mesh = context_mesh


def _note_scan(layer: nn.Module, name: str, scan_kernel: str) -> None:
    kernel = f"{name} ({scan_kernel}) after a convolution ({layer.convolution_kernel})"
    record(layer, AttentionLayer(0, 0, None, kernel))


@torch.compiler.disable  # tracing would specialize on each pack's segments
def _convolution(
    layer: nn.Module,
    pack: RecurrentPackMask,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    """Takes and returns (1, channels, tokens)."""
    if activation not in ("silu", "swish"):
        raise NotImplementedError(f"its convolution's activation is {activation}")
    mesh = pack.context_mesh
    x = all_tokens(x.squeeze(0).T.to(weight.dtype), mesh)  # Falcon-H1's comes in fp32
    bias = None if bias is None else own_part(bias, mesh)
    y, kernel = recurrence.convolution(pack.tree, x, own_part(weight, mesh), bias)
    vars(layer)["convolution_kernel"] = kernel
    return own_tokens(y, mesh).T[None]


@torch.compiler.disable
def _delta_rule(
    layer: nn.Module,
    pack: RecurrentPackMask,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes and returns (1, tokens, heads, ...)."""
    if not use_qk_l2norm_in_kernel:
        raise NotImplementedError("its delta rule does not normalize its keys")
    mesh = pack.context_mesh
    inputs = (all_tokens(x.squeeze(0), mesh) for x in (q, k, v, g, beta))
    output, kernel = recurrence.delta_rule(pack.tree, *inputs)
    _note_scan(layer, "the gated delta rule", kernel)
    return own_tokens(output, mesh)[None], None


@torch.compiler.disable
def _mamba2(
    layer: nn.Module,
    pack: RecurrentPackMask,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    chunk_size: int,
    **options: Any,
) -> Tensor:
    """Takes and returns (1, tokens, heads, ...)."""
    if options.get("z") is not None or not options.get("dt_softplus"):
        raise NotImplementedError("its Mamba 2 scan has a gate, or no softplus")
    mesh = pack.context_mesh
    dt = F.softplus(dt.float() + options["dt_bias"]).clamp(*options["dt_limit"])
    x, dt = (all_tokens(own.squeeze(0), mesh) for own in (x, dt))
    b, c = (all_tokens(repeat_heads(own.squeeze(0), mesh), mesh) for own in (b, c))
    a, d = (own_part(weight, mesh) for weight in (a, options["D"]))
    output, kernel = recurrence.mamba2(pack.tree, x, dt, a, b, c, d, chunk_size)
    _note_scan(layer, "Mamba 2's scan", kernel)
    return own_tokens(output, mesh)[None]


_OURS: dict[str, Callable[..., Any]] = {
    RECURRENT_CONVOLUTION: _convolution,
    DELTA_RULE: _delta_rule,
    MAMBA2_SCAN: _mamba2,
}


def _ours_in_a_pack(stock: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    def dispatch(
        *arguments: Any, layer_and_pack: tuple[nn.Module, RecurrentPackMask] | None = None, **options: Any
    ) -> Any:
        if layer_and_pack is None:
            return stock(*arguments, **options)
        return ours(*layer_and_pack, *arguments, **options)

    return dispatch


def _mask_of_a_pack(stock: Callable[..., Any]) -> Callable[..., Any]:
    def create_mask(config: Any, inputs_embeds: Tensor, *arguments: Any, **options: Any) -> Any:
        pack = running_pack.get(None)
        if pack is None:
            return stock(config, inputs_embeds, *arguments, **options)
        return RecurrentPackMask(Tree(pack.segments, inputs_embeds.device), pack.context_mesh)

    return create_mask


@functools.cache
def _patch_globals(source: ModuleType) -> None:
    """This lasts for the process, and changes nothing outside a pack."""
    names = vars(source)
    names[RECURRENT_MASK] = _mask_of_a_pack(names[RECURRENT_MASK])
    for name in _OURS.keys() & names.keys():
        names[name] = _ours_in_a_pack(names[name], _OURS[name])


@functools.cache
def _taking_packs(stock: Callable[..., Any]) -> Callable[..., Any]:
    def forward(
        self: nn.Module, hidden_states: Tensor, cache_params: Any = None, attention_mask: Any = None, **options: Any
    ) -> Any:
        if isinstance(attention_mask, RecurrentPackMask):
            return stock(self, hidden_states, layer_and_pack=(self, attention_mask), **options)
        return stock(self, hidden_states, cache_params=cache_params, attention_mask=attention_mask, **options)

    return forward


def pack_recurrent_layers(model: nn.Module) -> None:
    """Patches the layers whose scan we have. The probe finds any other that carries state between sequences."""
    keep_gpu_kernels_to_gpus(model)  # first, since it cannot see through our functions
    for module in model.modules():
        forward = type(module).forward
        if globals_called(forward) & {DELTA_RULE, MAMBA2_SCAN}:
            _patch_globals(sys.modules[forward.__module__])
            replace_forward(module, _taking_packs(forward))
