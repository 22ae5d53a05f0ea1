"""Finds a run's best step, and tells when it has stopped improving."""

import math
from collections.abc import Iterable

from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.tracking.verdict import History


def best_step(config: RunConfig, history: History, among: Iterable[int] | None = None) -> int | None:
    """Returns the first of the steps with the best ranking metric, or None if none of them has it."""
    ranking = config.ranking
    costs = {step: ranking.cost(history.get(step, {})) for step in (history if among is None else among)}
    return min((step for step in costs if costs[step] < math.inf), key=lambda step: (costs[step], step), default=None)


def describe_step(config: RunConfig, history: History, step: int) -> str:
    name = config.ranking.metric_name or ""
    return f"step {step} ({name} {history[step][name]:.4f})"


def is_out_of_patience(config: RunConfig, history: History) -> bool:
    """Whether the last step is a validation, and `early_stopping_patience` of them have followed the best one."""
    patience = config.schedule.early_stopping_patience
    name = config.ranking.metric_name
    if not (patience and history and name in history[next(reversed(history))]):
        return False
    best = best_step(config, history) or 0
    return sum(step > best and name in metrics for step, metrics in history.items()) >= patience
