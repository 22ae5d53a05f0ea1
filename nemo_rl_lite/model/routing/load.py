"""What a batch's routers did, as sums that add up over packs and ranks, and as metrics."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class RoutingSums(NamedTuple):
    tokens: Tensor  # (layers, experts): how many each expert got
    mismatches: Tensor  # of the replayed routes, how many the router would have changed, and how many there were
    balance_loss: Tensor  # the global batch's mean, once all is added up; it stays 0 without the loss

    @classmethod
    def zeros(cls, layers: int, experts: int, device: torch.device) -> "RoutingSums":
        tokens = torch.zeros(layers, experts, dtype=torch.int64, device=device)
        return cls(tokens, tokens.new_zeros(2), torch.zeros(1, device=device))

    def on_host(self) -> "RoutingSums":
        return RoutingSums(*(part.cpu() for part in self))


def routing_metrics(shares: Sequence[RoutingSums], has_balance_loss: bool) -> dict[str, float]:
    total = RoutingSums(*(torch.stack(parts).sum(0) for parts in zip(*shares, strict=True)))
    tokens = total.tokens.double()
    load = tokens / tokens.mean(1, keepdim=True)
    metrics = {
        "expert_load_max": load.max().item(),
        "expert_load_min": load.min().item(),
        "expert_unused_fraction": (tokens == 0).double().mean().item(),
    }
    mismatched, replayed = total.mismatches.tolist()
    if replayed:
        metrics["router_mismatch_fraction"] = mismatched / replayed
    if has_balance_loss:
        metrics["router_aux_loss"] = total.balance_loss.item()
    return metrics
