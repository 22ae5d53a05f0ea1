"""Delayed scaling for FP8: the scales follow a history of amaxes, and change only after an optimizer step."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl_lite.checkpoint.tensors import Part, Reader
from nemo_rl_lite.config.schema import Fp8Config
from nemo_rl_lite.ops.fp8 import FORWARD, GRADIENT, Quantized
from nemo_rl_lite.parallel.dims import ParallelDims

ROLES = ("input", "weight", "gradient")
INPUT, WEIGHT, OUTPUT_GRADIENT = range(len(ROLES))
# How far a tensor may outgrow its history. Weights barely move; E5M2 has range to spare, and gradients vary most.
HEADROOM = (2.0, 1.0, 16.0)
_FORMAT_MAX = (torch.finfo(FORWARD).max, torch.finfo(FORWARD).max, torch.finfo(GRADIENT).max)
_MAX_EXPONENT = 60  # so that two scales multiply to a finite number


def scales_for(amax: Tensor, fallback: Tensor) -> Tensor:
    """Returns the largest powers of two that leave the headroom, or `fallback` where an amax is zero.

    Powers of two scale without rounding.
    """
    limit = amax.new_tensor(_FORMAT_MAX) / amax.new_tensor(HEADROOM) / amax
    limit = limit.clamp(2.0**-_MAX_EXPONENT, 2.0**_MAX_EXPONENT)
    exponent = torch.frexp(limit).exponent - 1
    power_of_two = ((exponent + 127) << 23).view(torch.float32)  # built from its bits, so it is exact
    return torch.where(amax > 0, power_of_two, fallback)


class DelayedScaling:
    """Holds the amaxes and scales, in tables of shape (linears, roles). The policy and its reference share it."""

    def __init__(self, names: list[str], config: Fp8Config, layout: ParallelDims) -> None:
        self.names = names
        self._dims = layout
        self._amax_mesh = layout.model_parallel if config.tp_only_amax_red else layout.world
        self._amax = torch.zeros(len(names), len(ROLES), device=layout.device)  # of the step in progress
        self.history = self._amax.new_zeros(config.amax_history_len, *self._amax.shape)  # the newest first
        self.first_scales = torch.ones_like(self._amax)
        self.scales = self.first_scales
        self._out_of_range = self._amax.new_zeros(len(ROLES), 2, dtype=torch.int64)  # saturated, underflowed
        self._elements = [0] * len(ROLES)
        self.is_recording = True
        self.is_calibrating = False
        self.input_dtype: torch.dtype | None = None  # as last seen

    def note_amax(self, row: int, column: int | slice, amax: Tensor) -> None:
        """Folds an amax into this step's."""
        if self.is_recording:
            finite = amax.float().nan_to_num(nan=0, posinf=0)  # or one bad step would spoil the next ones' scales
            self._amax[row, column] = torch.maximum(self._amax[row, column], finite)

    def record(self, row: int, *casts: Quantized) -> None:
        """Records a linear's casts, one for each role.

        It runs in backward, so the reference, validation and recomputed forward passes record nothing.
        """
        self.input_dtype = casts[INPUT].data.dtype
        self.note_amax(row, slice(None), torch.stack([cast.amax for cast in casts]))
        if self.is_recording:
            self._out_of_range += torch.stack([torch.stack([cast.saturated, cast.underflowed]) for cast in casts])
            self._elements = [count + cast.data.numel() for count, cast in zip(self._elements, casts, strict=True)]

    def take_counts(self) -> list[list[int]]:
        """Returns and resets this rank's counts of cast elements: [saturated, underflowed, all] for each role."""
        counts = [[*lost, count] for lost, count in zip(self._out_of_range.tolist(), self._elements, strict=True)]
        self._out_of_range.zero_()
        self._elements = [0] * len(ROLES)
        return counts

    def discard(self) -> None:
        """Forgets this step's amaxes."""
        self._amax.zero_()

    def update(self) -> None:
        """Adds this step's amaxes to the history, in one all-reduce, and sets the scales. Every rank must call this."""
        dist.all_reduce(self._amax, dist.ReduceOp.MAX, self._amax_mesh.get_group())
        self._advance_history()
        self.discard()

    def _advance_history(self) -> None:
        self._set_history(torch.cat([self._amax[None], self.history[:-1]]))

    def _set_history(self, history: Tensor) -> None:
        self.history = history
        self.scales = scales_for(history.amax(0), self.first_scales)

    @contextmanager
    def calibrating(self, is_first: bool) -> Iterator[None]:
        """Makes the layers compute without FP8 and note amaxes, which stand in for a missing history."""
        self.discard()
        self.is_calibrating = True
        try:
            yield
        finally:
            self.is_calibrating = False
        dist.all_reduce(self._amax, dist.ReduceOp.MAX, self._dims.world.get_group())  # some ranks had only filler
        if is_first:
            self.first_scales = scales_for(self._amax, self.first_scales)
            self.scales = self.first_scales
        else:
            self._advance_history()
        self.discard()

    @contextmanager
    def as_at_first(self) -> Iterator[None]:
        """Uses the first step's scales, for the reference, whose logprobs must never change."""
        current = self.scales
        self.scales = self.first_scales
        try:
            yield
        finally:
            self.scales = current

    def snapshot(self) -> dict[str, Part]:
        """Returns this rank's part of a checkpoint.

        Each data-parallel rank saves a history, since with `tp_only_amax_red` they differ.
        """
        if self._dims.model_parallel.get_local_rank() != 0:
            return {}
        dp_rank = self._dims.dp.get_local_rank()
        history = self.history.cpu()
        first_scales = self.first_scales.cpu()
        parts = {}
        for row, name in enumerate(self.names):
            parts[f"fp8_history/{name}"] = Part(history[None, :, row].contiguous().clone(), (dp_rank, 0, 0))
            if dp_rank == 0:
                parts[f"fp8_first_scales/{name}"] = Part(first_scales[row].clone(), (0,))
        return parts

    def restore(self, reader: Reader) -> str | None:
        """Loads the history and the first scales. Returns what was done, or None if the checkpoint has no FP8."""
        if f"fp8_history/{self.names[0]}" not in reader:
            return None
        first_scales = torch.stack([reader.read(f"fp8_first_scales/{name}") for name in self.names])
        self.first_scales = first_scales.to(self._amax)

        # (data-parallel ranks, steps, linears, roles)
        saved = torch.stack([reader.read(f"fp8_history/{name}") for name in self.names], dim=2)
        dp = self._dims.dp
        keeps_own = len(saved) == dp.size() and self._amax_mesh is self._dims.model_parallel
        history = saved[dp.get_local_rank()] if keeps_own else saved.amax(0)
        padded = torch.cat([history.to(self._amax), torch.zeros_like(self.history)])  # its length may have changed
        self._set_history(padded[: len(self.history)])

        if keeps_own or torch.equal(saved.amax(0), saved.amin(0)):
            return "amax history restored"
        return f"the amax histories of {len(saved)} ranks were merged by maximum"
