"""One rank's shard of a model, with its adapters, its FP8 state and its optimizer."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch

from nemo_rl_lite.batch import Pack
from nemo_rl_lite.config.schema import PolicyConfig
from nemo_rl_lite.model.flops import FlopCounter
from nemo_rl_lite.model.heads import Head, Output, map_output
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.model.optimizer import CompensatedAdamW, clipping_scale
from nemo_rl_lite.model.transforms.fp8 import Fp8
from nemo_rl_lite.model.transforms.lora import Adapters
from nemo_rl_lite.parallel.fsdp import move, release


class OptimizerStep(NamedTuple):
    grad_norm: float  # before clipping
    unchanged_fraction: float  # of the weights
    fp8_counts: list[list[int]]  # for each role: saturated, underflowed and all values on this rank


@dataclass(frozen=True)
class LoadedModel:
    lm: LogprobModel
    config: PolicyConfig
    flops: FlopCounter
    adapters: Adapters | None
    fp8: Fp8 | None
    grad_mode_branch: str | None  # what may compute differently under no_grad, if anything
    trained_by: CompensatedAdamW | None = None
    is_reference: bool = False  # it then runs without adapters, and with the first step's FP8 scales

    @property
    def optimizer(self) -> CompensatedAdamW:
        if self.trained_by is None:
            raise ValueError(f"{self.config.model_name} was loaded frozen, and has no optimizer")
        return self.trained_by

    def casting_once(self) -> AbstractContextManager[None]:
        return self.fp8.casting_once() if self.fp8 else nullcontext()

    @contextmanager
    def computing_in(self, dtype: torch.dtype) -> Iterator[None]:
        """Computes as a sampler in that dtype would, without FP8."""
        with self.lm.computing_in(dtype), self.fp8.switched_off() if self.fp8 else nullcontext():
            yield

    def forward(self, packs: list[Pack], head: Head[Output]) -> list[Output]:
        """Gives bitwise what a training forward would, but saves nothing for backward."""
        with ExitStack() as stack:
            if self.is_reference and self.adapters:
                stack.enter_context(self.adapters.switched_off())
            if self.is_reference and self.fp8:
                stack.enter_context(self.fp8.scaling.as_at_first())
            stack.callback(release, self.lm)
            stack.enter_context(torch.set_grad_enabled(self.grad_mode_branch is not None))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)))
            stack.enter_context(self.casting_once())
            return [map_output(torch.Tensor.detach, self.lm(pack, head)) for pack in packs]

    def allocate_optimizer_state(self) -> None:
        """Allocates it before any activation. Made later, it would lie among them and fragment their memory."""
        for parameter in self.optimizer.parameters:
            self.optimizer.state_of(parameter)

    def step(self, lr: float) -> OptimizerStep:
        """Clips and applies the accumulated gradient. If that is not finite, nothing changes."""
        norm = self.optimizer.gradient_norm()
        is_finite = math.isfinite(norm)
        unchanged = self.optimizer.step(lr, clipping_scale(norm, self.config.max_grad_norm)) if is_finite else 1.0
        self.optimizer.zero_grad()
        if self.fp8 is None:
            return OptimizerStep(norm, unchanged, [])
        if is_finite:
            self.fp8.scaling.update()
        else:
            self.fp8.scaling.discard()
        return OptimizerStep(norm, unchanged, self.fp8.scaling.take_counts())

    def move(self, device: torch.device) -> None:
        """Moves the weights and the optimizer's state between the GPU and host memory."""
        if self.config.dtensor_cfg.cpu_offload:  # they live in host memory anyway
            return
        if self.is_reference and self.adapters:  # its weights are another model's
            return
        move(self.lm, device)
        if self.trained_by:
            self.trained_by.follow_weights()
