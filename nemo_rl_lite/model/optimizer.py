"""AdamW that loses no small update to bf16, gradient clipping, and learning-rate schedules."""

import math
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from nemo_rl_lite.config.schema import AdamWConfig, SchedulerConfig
from nemo_rl_lite.ops.adamw import adamw_step, join, split, sum_of_squares
from nemo_rl_lite.parallel.dtensor import is_first_copy, local


def _first_remainder(weight: Tensor) -> Tensor:
    """Returns initial remainders that spread bf16 weights evenly within their ulps, which changes no weight.

    From remainders of zero, no weight would move until its updates added up to half an ulp, which can take hundreds of
    steps. Spread out, the right share of them moves from the first step. A hash makes them independent of the sharding.
    """
    bits = weight.view(torch.int16).int() & 0x7FFF
    columns = torch.arange(weight.shape[-1], dtype=torch.int32, device=weight.device) if weight.dim() > 1 else 0
    spread = (((bits << 16) ^ bits ^ columns) * 0x61C88647) >> 16  # Fibonacci hashing, in wrapping int32
    return spread.masked_fill_(bits == 0, 0).short()


class CompensatedAdamW:
    """AdamW. A bf16 weight also keeps the 16 bits that rounding took off, so it steps as fp32 would.

    A bf16 Kahan term, the same size, would itself stop taking in updates below about 1e-5 of the weight.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], config: AdamWConfig) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.config = config
        self._state: dict[nn.Parameter, dict[str, Tensor]] = {}

    def moments_of(self, parameter: nn.Parameter) -> tuple[str, ...]:
        """Names the running means that the weight's state has."""
        return "mean", "mean_square"

    def state_of(self, parameter: nn.Parameter) -> dict[str, Tensor]:
        """Returns the state of this rank's shard, which is made at the first call."""
        if parameter not in self._state:
            weight = local(parameter)
            state = {name: torch.zeros_like(weight, dtype=torch.float32) for name in self.moments_of(parameter)}
            state["step"] = torch.zeros(())  # on the host, which reads it
            if weight.dtype == torch.bfloat16:
                state["remainder"] = _first_remainder(weight.detach())
            self._state[parameter] = state
        return self._state[parameter]

    def saved_state(self, parameter: nn.Parameter) -> dict[str, Tensor]:
        """Returns the state to save, with the unrounded fp32 weight. The tensors may be the live ones."""
        state = self.state_of(parameter)
        weight = local(parameter)
        if "remainder" in state:
            weight = join(weight, state["remainder"])
        return state | {"weight": weight}

    def load_state(self, parameter: nn.Parameter, saved: dict[str, Tensor]) -> None:
        """Sets a weight and its state from what `saved_state` returned, in any precision."""
        state = self.state_of(parameter)
        weight = local(parameter)
        for name in (*self.moments_of(parameter), "step"):
            state[name].copy_(saved[name].reshape_as(state[name]))
        if "remainder" in state:
            split(saved["weight"].reshape_as(weight), weight, state["remainder"])
        else:
            weight.copy_(saved["weight"].reshape_as(weight))

    @torch.no_grad()
    def gradient_norm(self) -> float:
        """Returns the norm over all ranks, in fp64: an fp32 sum over an embedding is off in the fourth digit."""
        squares = [
            sum_of_squares(local(parameter.grad)) * is_first_copy(parameter)
            for parameter in self.parameters
            if parameter.grad is not None
        ]
        total = torch.stack(squares).sum()
        if isinstance(self.parameters[0], DTensor):
            dist.all_reduce(total)
        return total.sqrt().item()

    @torch.no_grad()
    def step(self, lr: float, gradient_scale: float = 1.0) -> float:
        """Updates the weights. Returns the fraction whose stored value did not change."""
        changed = torch.zeros((), dtype=torch.int64, device=self.parameters[0].device)
        with_gradients = [parameter for parameter in self.parameters if parameter.grad is not None]
        for parameter, moved in self._update(with_gradients, lr, gradient_scale):
            changed += moved * is_first_copy(parameter)
        if isinstance(self.parameters[0], DTensor):
            dist.all_reduce(changed)
        return 1 - int(changed) / sum(parameter.numel() for parameter in self.parameters)

    def _update(
        self, parameters: list[nn.Parameter], lr: float, gradient_scale: float
    ) -> Iterator[tuple[nn.Parameter, Tensor]]:
        """Updates each weight, and yields it with how many of its shard's stored elements changed."""
        for parameter in parameters:
            assert parameter.grad is not None
            state = self.state_of(parameter)
            yield parameter, adamw_step(local(parameter), local(parameter.grad), state, self.config, lr, gradient_scale)

    def follow_weights(self) -> None:
        """Moves each weight's state to the device that the weight is now on, without waiting for the copies."""
        for parameter, state in self._state.items():
            for name in state.keys() - {"step"}:
                state[name] = state[name].to(local(parameter).device, non_blocking=True)

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None


def clipping_scale(norm: float, max_norm: float | None) -> float:
    """Returns the factor that clips a gradient of this norm."""
    return 1.0 if max_norm is None else min(1.0, max_norm / (norm + 1e-6))


def learning_rate(peak: float, schedule: SchedulerConfig, step: int, total_steps: int) -> float:
    """Returns the rate at `step`, counted from 1. No step gets a rate of zero, which would waste its batch."""
    warmup = schedule.warmup_of(total_steps)
    if step <= warmup:
        return peak * step / warmup
    progress = (step - 1 - warmup) / (total_steps - warmup)
    decay = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return schedule.min_lr + (peak - schedule.min_lr) * decay[schedule.name]
