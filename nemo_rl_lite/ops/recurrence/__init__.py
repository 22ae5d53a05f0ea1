"""Recurrent layers' operators over a pack. A segment starts from its parent's last state and last tokens.

Each returns its output, and a description of what ran. Gradients flow from a segment to its ancestors.
"""

import functools
import importlib
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from nemo_rl_lite.ops.recurrence import pytorch
from nemo_rl_lite.ops.recurrence.choice import run_fastest
from nemo_rl_lite.ops.recurrence.scan import scan_tree
from nemo_rl_lite.ops.recurrence.tree import CHUNK, Batch, Tree

_SIGNED = (-1.0, 1.0)


def _convolution(tree: Tree, inputs: Sequence[Tensor], use_kernel: bool, weight: Tensor, bias: Tensor | None) -> Tensor:
    (x,) = inputs
    windows = tree.windows(weight.shape[1] - 1)
    # Unlike indexing, an embedding lookup adds up a repeated token's gradients in a fixed order.
    extended = F.embedding(windows.sources, F.pad(x, (0, 0, 0, 1))).T[None]
    if use_kernel:
        y = importlib.import_module("causal_conv1d").causal_conv1d_fn(extended, weight, bias, activation="silu")
    else:
        y = pytorch.convolution(extended, weight, bias)
    return y[0].T.index_select(0, windows.slots)


def convolution(tree: Tree, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, str]:
    """Computes a causal depthwise convolution, and then SiLU. x: (tokens, channels). weight: (channels, width)."""
    operator = functools.partial(_convolution, weight=weight, bias=bias)
    return run_fastest("causal_conv1d", operator, tree, [x], [_SIGNED])


def _fla(batch: Batch, inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
    q, k, v, g, beta = inputs
    return importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule(
        q,
        k,
        v,
        g=g,
        beta=beta,
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=batch.cu_seqlens,
        chunk_indices=batch.chunk_indices,
        chunk_size=CHUNK,
    )


def _delta_rule(tree: Tree, inputs: Sequence[Tensor], use_kernel: bool) -> Tensor:
    if use_kernel:
        return scan_tree(_fla, tree.varlen, inputs, recompute=False)
    return scan_tree(lambda _, parts, state: pytorch.delta_rule(parts, state), tree.padded, inputs, recompute=True)


def delta_rule(tree: Tree, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, str]:
    """Normalizes q and k, and runs the gated delta rule. Returns v's shape.

    q, k, v: (tokens, heads, width). g, the log of the decay, and beta: (tokens, heads).
    """
    ranges = [_SIGNED, _SIGNED, _SIGNED, (-0.05, 0.0), (0.0, 1.0)]
    return run_fastest("fla", _delta_rule, tree, [q, k, v, g, beta], ranges)


def _mamba2(tree: Tree, inputs: Sequence[Tensor], use_kernel: bool, a: Tensor, d: Tensor, chunk_size: int) -> Tensor:
    def scan(_: Batch, parts: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        if not use_kernel:
            return pytorch.mamba2(parts, a, d, state)
        x, dt, b, c = parts
        kernel = importlib.import_module("mamba_ssm.ops.triton.ssd_combined").mamba_chunk_scan_combined
        return kernel(x, dt, a, b, c, chunk_size, D=d, initial_states=state, return_final_states=True)

    # Padded for the kernel too, since it has no gradient for the states of sequences that lie end to end.
    return scan_tree(scan, tree.padded, inputs, recompute=not use_kernel)


def mamba2(
    tree: Tree, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, chunk_size: int
) -> tuple[Tensor, str]:
    """Runs Mamba 2's scan, with the paper's names. Returns x's shape. Only mamba_ssm reads `chunk_size`.

    x: (tokens, heads, width). dt, after its softplus: fp32 (tokens, heads). b, c: (tokens, groups, state size).
    a, d: (heads,).
    """
    operator = functools.partial(_mamba2, a=a, d=d, chunk_size=chunk_size)
    return run_fastest("mamba_ssm", operator, tree, [x, dt, b, c], [_SIGNED, (0.0, 0.05), _SIGNED, _SIGNED])
