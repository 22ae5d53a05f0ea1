"""Delayed scaling for FP8: a table of scales that follows a history of amaxes, and changes only after an update."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl_lite.checkpoint.tensors import Part, Reader
from nemo_rl_lite.config.schema import Fp8Config
from nemo_rl_lite.ops.fp8 import FORWARD, GRADIENT, Quantized
from nemo_rl_lite.parallel.dims import ParallelDims

ROLES = "input", "weight", "gradient"
# How far a tensor may outgrow its history. Weights barely move; E5M2 has range to spare, and gradients vary most.
HEADROOM = 2.0, 1.0, 16.0
_LARGEST = torch.finfo(FORWARD).max, torch.finfo(FORWARD).max, torch.finfo(GRADIENT).max
_MOST_BITS = 60  # so that the product of two scales is finite


def scales_for(amax: Tensor, fallback: Tensor) -> Tensor:
    """Powers of two, which scale without rounding. An amax of zero says nothing, so it takes the fallback."""
    room = amax.new_tensor(_LARGEST) / amax.new_tensor(HEADROOM) / amax
    exponent = torch.frexp(room.clamp(2.0**-_MOST_BITS, 2.0**_MOST_BITS)).exponent - 1
    return torch.where(amax > 0, ((exponent + 127) << 23).view(torch.float32), fallback)


class DelayedScaling:
    """Its tables have a row for each linear layer and a column for each role. The reference shares it."""

    def __init__(self, names: list[str], config: Fp8Config, layout: ParallelDims) -> None:
        self.names, self._layout = names, layout
        self._sharing = layout.model_parallel if config.tp_only_amax_red else layout.world
        self._amax = torch.zeros(len(names), len(ROLES), device=layout.device)
        self.history = self._amax.new_zeros(config.amax_history_len, *self._amax.shape)  # the newest first
        self.scales = self.first_scales = torch.ones_like(self._amax)
        self._losses = self._amax.new_zeros(len(ROLES), 2, dtype=torch.int64)
        self._elements = [0] * len(ROLES)
        self.is_recording = True
        self.is_calibrating = False
        self.input_dtype: torch.dtype | None = None  # as last seen

    def note_amax(self, row: int, column: int | slice, amax: Tensor) -> None:
        if self.is_recording:
            finite = amax.float().nan_to_num(nan=0, posinf=0)  # or one bad step would spoil the next ones' scales
            self._amax[row, column] = torch.maximum(self._amax[row, column], finite)

    def record(self, row: int, *casts: Quantized) -> None:
        """Runs in backward, so the reference, validation and recomputed forwards record nothing."""
        self.input_dtype = casts[0].data.dtype
        self.note_amax(row, slice(None), torch.stack([cast.amax for cast in casts]))
        if self.is_recording:
            self._losses += torch.stack([torch.stack([cast.saturated, cast.underflowed]) for cast in casts])
            self._elements = [count + cast.data.numel() for count, cast in zip(self._elements, casts, strict=True)]

    def take_counts(self) -> list[list[int]]:
        """For each role, the elements that this rank has cast since the last call: saturated, underflowed and all."""
        counts = [[*lost, count] for lost, count in zip(self._losses.tolist(), self._elements, strict=True)]
        self._losses.zero_()
        self._elements = [0] * len(ROLES)
        return counts

    def discard(self) -> None:
        self._amax.zero_()

    def update(self) -> None:
        """Every rank must call this. All amaxes travel in this one collective."""
        dist.all_reduce(self._amax, dist.ReduceOp.MAX, self._sharing.get_group())
        self._set_history(torch.cat([self._amax[None], self.history[:-1]]))
        self.discard()

    def _set_history(self, history: Tensor) -> None:
        self.history, self.scales = history, scales_for(history.amax(0), self.first_scales)

    @contextmanager
    def calibrating(self, is_first: bool) -> Iterator[None]:
        """Inside, layers compute without FP8 and note amaxes, which stand in for the history that there is not."""
        self.discard()
        self.is_calibrating = True
        try:
            yield
        finally:
            self.is_calibrating = False
        dist.all_reduce(self._amax, dist.ReduceOp.MAX, self._layout.world.get_group())  # some ranks had only filler
        if is_first:
            self.scales = self.first_scales = scales_for(self._amax, self.first_scales)
        else:
            self._set_history(torch.cat([self._amax[None], self.history[:-1]]))
        self.discard()

    @contextmanager
    def as_at_first(self) -> Iterator[None]:
        """For the reference, whose logprobs must never change."""
        present, self.scales = self.scales, self.first_scales
        try:
            yield
        finally:
            self.scales = present

    def snapshot(self) -> dict[str, Part]:
        """A history for each data-parallel rank, since with `tp_only_amax_red` they differ."""
        parts, rank = {}, self._layout.dp.get_local_rank()
        if self._layout.model_parallel.get_local_rank() == 0:
            history, first = self.history.cpu(), self.first_scales.cpu()
            for row, name in enumerate(self.names):
                parts[f"fp8_history/{name}"] = Part(history[None, :, row].contiguous().clone(), (rank, 0, 0))
                if rank == 0:
                    parts[f"fp8_first_scales/{name}"] = Part(first[row].clone(), (0,))
        return parts

    def restore(self, reader: Reader) -> str | None:
        """Returns what was done, or None if the checkpoint was saved without FP8."""
        if f"fp8_history/{self.names[0]}" not in reader:
            return None
        self.first_scales = torch.stack([reader.read(f"fp8_first_scales/{name}") for name in self.names]).to(self._amax)
        saved, dp = torch.stack([reader.read(f"fp8_history/{name}") for name in self.names], dim=2), self._layout.dp
        keeps_own = len(saved) == dp.size() and self._sharing is self._layout.model_parallel
        newest = (saved[dp.get_local_rank()] if keeps_own else saved.amax(0))[: len(self.history)]
        self._set_history(torch.cat([newest.to(self._amax), torch.zeros_like(self.history)])[: len(self.history)])
        merged = not keeps_own and not torch.equal(saved.amax(0), saved.amin(0))
        return f"the amax histories of {len(saved)} ranks were merged by maximum" if merged else "amax history restored"
