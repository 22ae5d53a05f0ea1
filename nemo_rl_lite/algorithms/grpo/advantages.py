"""How much better each of a prompt's completions is than the others."""

from collections.abc import Sequence

import numpy as np

STD_FLOOR = 1e-4  # added to the standard deviation, so that rounding noise among equal rewards is not blown up


def group_advantages(rewards: Sequence[float], leave_one_out: bool, normalize: bool) -> list[float]:
    """The scale is the whole group's: the others' alone is 0 for the winner of [1, 0, 0, 0]."""
    values = np.asarray(rewards, dtype=np.float64)
    if len(set(rewards)) == 1:
        return [0.0] * len(values)
    baseline = (values.sum() - values) / (len(values) - 1) if leave_one_out else values.mean()
    return ((values - baseline) / (values.std(ddof=1) + STD_FLOOR if normalize else 1)).tolist()
