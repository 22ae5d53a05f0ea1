"""Records which experts the stock model chooses."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nemo_rl_lite.generation.routes import route_dtype
from nemo_rl_lite.model.transforms.experts import find_experts


class RouteRecorder:
    def __init__(self, model: nn.Module) -> None:
        layers = list(find_experts(model).values())
        self._dtype = route_dtype(max(len(experts.down_proj) for experts in layers))
        self._chosen: list[Tensor] = []  # by layer
        model.register_forward_pre_hook(lambda *_: self._chosen.clear())
        for experts in layers:
            experts.register_forward_pre_hook(self._record)

    def _record(self, experts: nn.Module, arguments: tuple[Any, ...]) -> None:
        top_k_index = arguments[1]
        self._chosen.append(top_k_index.short())

    def last_routes(self, sequences: int) -> np.ndarray:
        """Returns the routes of the last forward pass, as (sequences, tokens, layers, top k)."""
        routes = torch.stack(self._chosen, dim=1).unflatten(0, (sequences, -1))
        return routes.cpu().numpy().astype(self._dtype)
