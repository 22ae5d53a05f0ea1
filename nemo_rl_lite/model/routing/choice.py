"""Sees, and may replace, the experts that a stock router chooses.

Routers differ in how they score experts and weigh the chosen ones, but nearly all choose with one `topk`. Answering
that call leaves the rest of the model's own arithmetic, and its gradient, as it is.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nemo_rl_lite.batch import NO_EXPERT

_READ_LOGITS = ("softmax", "sigmoid", "topk")


class Choice(TorchFunctionMode):
    """Watches one call of a block that has `experts` experts. `routes` (tokens, k) are those to use instead."""

    def __init__(self, experts: int, routes: Tensor | None) -> None:
        super().__init__()
        self._experts = experts
        self._routes = routes
        self._logits: Tensor | None = None
        self._is_sigmoid = False
        self._own: list[Tensor] = []  # what the router would have chosen, at each `topk`

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        if name not in _READ_LOGITS or not args or args[0].shape[1:] != (self._experts,):
            return result
        if self._logits is None:
            self._logits = args[0]
            self._is_sigmoid = name == "sigmoid"
        if name != "topk":
            return result
        self._own.append(result.indices)
        if self._routes is None or self._routes.shape != result.indices.shape:
            return result
        chosen = torch.where(self._routes == NO_EXPERT, result.indices, self._routes)
        return torch.return_types.topk((args[0].gather(1, chosen), chosen))

    def was_followed(self, chosen: Tensor) -> bool:
        """Tells whether the experts that the block goes on with are those of one `topk`."""
        shapes = [indices.shape for indices in self._own]
        return shapes == [chosen.shape] and (self._routes is None or self._routes.shape == chosen.shape)

    def probabilities(self) -> Tensor:
        """Returns the router's distribution over all experts: fp32 (tokens, experts)."""
        assert self._logits is not None
        logits = self._logits.float()
        if not self._is_sigmoid:
            return logits.softmax(1)
        scores = logits.sigmoid()
        return scores / scores.sum(1, keepdim=True)

    def mismatches(self) -> Tensor:
        """Counts the replayed tokens for which the router would have chosen other experts, and all replayed tokens."""
        assert self._routes is not None
        is_replayed = (self._routes != NO_EXPERT).all(1)
        differs = (self._routes.sort().values != self._own[0].sort().values).any(1)
        return torch.stack([(differs & is_replayed).sum(), is_replayed.sum()])
