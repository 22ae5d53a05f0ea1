"""Runs a scan over a tree of segments, a batch at a time, and hands each parent's last state to its children."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nemo_rl_lite.ops.recurrence.tree import CHUNK, Batch, Schedule

# Maps a batch, its inputs and its first states to its outputs and its last states. None stands for zeros.
Scan = Callable[[Batch, Sequence[Tensor], Tensor | None], tuple[Tensor, Tensor]]


def _from_parents(scan: Scan, batch: Batch, count: int, *tensors: Tensor) -> tuple[Tensor, Tensor]:
    """Takes `count` inputs, and then each piece's first state. It copies those, so that no copy need be saved."""
    states = tensors[count:]
    return scan(batch, tensors[:count], torch.stack(states) if states else None)


def scan_tree(scan: Scan, schedule: Schedule, inputs: Sequence[Tensor], recompute: bool) -> Tensor:
    """Scans inputs of (tokens, heads, ...). Padding is zeros, which must leave a state as it is.

    With `recompute`, only the inputs and the parents' states are saved, and backward runs each batch again.
    """
    sizes = [math.prod(batch.shape) for batch in schedule.batches]
    parts = [x.new_zeros(sum(sizes), *x.shape[1:]).index_put_((schedule.slots,), x).split(sizes) for x in inputs]
    last_states: dict[int, Tensor] = {}  # by the piece's start
    outputs = []
    for index, batch in enumerate(schedule.batches):
        tensors = [part[index].unflatten(0, batch.shape) for part in parts]
        tensors += [last_states[piece.parent] for piece in batch.pieces if piece.parent is not None]
        run = functools.partial(_from_parents, scan, batch, len(inputs))
        states_outweigh_inputs = sizes[index] < CHUNK * len(batch.pieces)
        if recompute or states_outweigh_inputs:
            output, states = checkpoint(run, *tensors, use_reentrant=False, preserve_rng_state=False)
        else:
            output, states = run(*tensors)
        outputs.append(output.flatten(0, 1))
        for piece, state in zip(batch.pieces, states.unbind(), strict=True):
            if piece.start in schedule.parents:
                last_states[piece.start] = state
    return torch.cat(outputs).index_select(0, schedule.slots)
