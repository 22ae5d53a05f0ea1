"""Muon for the layers' matrices, on sharded weights. All other weights step by AdamW."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nemo_rl_lite.config.schema import AdamWConfig, OptimizerConfig
from nemo_rl_lite.model.layers import find_layers
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.model.optimizer import CompensatedAdamW
from nemo_rl_lite.ops.adamw import join, split
from nemo_rl_lite.parallel.dtensor import gathered, local
from nemo_rl_lite.utils.compat.torch import shard_region


def _is_matrix(name: str, weight: Tensor) -> bool:
    """Whether a layer's weight is a matrix, or one for each expert. A convolution's has a side of 1."""
    return weight.dim() in (2, 3) and min(weight.shape[-2:]) > 1 and not name.endswith("bias")


def _orthogonalized(direction: Tensor) -> Tensor:
    """Returns what torch's Muon adds to a weight at a rate of 1, scaled to the size of AdamW's updates."""
    update = torch.zeros_like(direction, dtype=torch.float32)
    for own, gradient in zip(update.view(-1, *update.shape[-2:]), direction.view(-1, *update.shape[-2:]), strict=True):
        own.grad = gradient.float()
        torch.optim.Muon([own], lr=1.0, weight_decay=0.0, momentum=0.0, adjust_lr_fn="match_rms_adamw").step()
    return update


class CompensatedMuon(CompensatedAdamW):
    """The momentum is sharded as the weight is. The ranks take turns to orthogonalize whole matrices."""

    def __init__(self, lm: LogprobModel, config: AdamWConfig) -> None:
        super().__init__(lm.parameters(), config)
        in_layers = [item for layer in find_layers(lm) for item in layer.named_parameters()]
        self.matrices = {weight for name, weight in in_layers if weight.requires_grad and _is_matrix(name, weight)}

    def moments_of(self, parameter: nn.Parameter) -> tuple[str, ...]:
        return ("mean",) if parameter in self.matrices else super().moments_of(parameter)

    def _update(
        self, parameters: list[nn.Parameter], lr: float, gradient_scale: float
    ) -> Iterator[tuple[nn.Parameter, Tensor]]:
        yield from super()._update([weight for weight in parameters if weight not in self.matrices], lr, gradient_scale)
        matrices = [weight for weight in parameters if weight in self.matrices]
        matrices.sort(key=Tensor.numel)  # so that the ranks' turns are about as long
        ranks = dist.get_world_size()
        for start in range(0, len(matrices), ranks):
            yield from self._update_one_each(matrices[start : start + ranks], lr, gradient_scale)

    def _update_one_each(
        self, matrices: list[Any], lr: float, gradient_scale: float
    ) -> Iterator[tuple[nn.Parameter, Tensor]]:
        rank = dist.get_rank()
        for owner, weight in enumerate(matrices):
            direction = self._whole_direction(weight, gradient_scale)
            if owner == rank:
                own_direction = direction
        own_update = _orthogonalized(own_direction) if rank < len(matrices) else None
        for owner, weight in enumerate(matrices):
            update = own_update if owner == rank else torch.empty(weight.shape, device=weight.device_mesh.device_type)
            assert update is not None
            dist.broadcast(update, owner)
            yield weight, self._apply(weight, update[shard_region(weight)], lr)

    def _whole_direction(self, weight: Any, gradient_scale: float) -> Tensor:
        """Updates the momentum, and gathers Nesterov's direction in bf16, to which torch would round it anyway."""
        state = self.state_of(weight)
        state["step"] += 1
        gradient = local(weight.grad).float() * gradient_scale
        state["mean"].lerp_(gradient, 1 - self.config.momentum)
        direction = torch.empty_like(weight, dtype=torch.bfloat16)
        local(direction).copy_(gradient.lerp_(state["mean"], self.config.momentum))
        return gathered(direction, torch.bfloat16)

    def _apply(self, weight: nn.Parameter, update: Tensor, lr: float) -> Tensor:
        shard = local(weight)
        remainder = self.state_of(weight).get("remainder")
        before = shard.clone()
        exact = shard if remainder is None else join(shard, remainder)
        exact.mul_(1 - lr * self.config.weight_decay)
        exact.add_(update.reshape_as(shard).to(shard.device), alpha=lr)
        if remainder is not None:
            split(exact, shard, remainder)
        return shard.ne(before).count_nonzero()


def make_optimizer(lm: LogprobModel, config: OptimizerConfig) -> CompensatedAdamW:
    if config.name == "muon":
        return CompensatedMuon(lm, config.kwargs)
    return CompensatedAdamW(lm.parameters(), config.kwargs)
