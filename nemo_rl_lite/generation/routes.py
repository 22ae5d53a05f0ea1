"""Collects a request's routes: the experts that each layer chose for each token, as (tokens, layers, top k)."""

import numpy as np

from nemo_rl_lite.utils.errors import InputError


def refuse_replay(reason: str) -> InputError:
    return InputError(f"policy.router_replay.enabled cannot hold: {reason}")


def route_dtype(experts: int) -> type[np.integer]:
    """Returns the narrowest dtype for an expert's index, since routes take far more memory than their tokens."""
    return np.uint8 if experts <= 256 else np.int16


class RouteLog:
    """Holds one sequence's routes from a position on. A token that is computed again keeps its first route."""

    def __init__(self, start: int) -> None:
        self.end = start
        self._chunks: list[np.ndarray] = []

    def add(self, routes: np.ndarray, end: int) -> None:
        """Takes the routes of the tokens just before position `end`, which must leave no gap."""
        known = len(routes) - (end - self.end)
        assert known >= 0
        self._chunks.append(routes[known:].copy())
        self.end = max(self.end, end)

    def whole(self) -> np.ndarray:
        return np.concatenate(self._chunks)
