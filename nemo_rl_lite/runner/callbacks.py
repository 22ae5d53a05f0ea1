"""Calls a program's own functions with each step's metrics."""

from collections.abc import Callable, Mapping, Sequence

from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.redaction import excerpt

Callback = Callable[[int, dict[str, float]], Mapping[str, float] | None]


def check_callbacks(callbacks: Sequence[Callback]) -> None:
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError("callbacks should be a list of functions f(step, metrics)")


def call_back(callbacks: Sequence[Callback], step: int, metrics: dict[str, float]) -> None:
    """Adds what each callback returns to `metrics`, which the next one then sees."""
    for callback in callbacks:
        result = callback(step, dict(metrics))
        if result is None:
            continue
        name = getattr(callback, "__name__", type(callback).__name__)
        try:
            added = {str(key): float(value) for key, value in result.items()}
        except (AttributeError, TypeError, ValueError):
            raise InputError(
                f"the callback {name} should give None or a dict of numbers, got {excerpt(result)}"
            ) from None
        changed = [
            key for key, value in added.items() if key == "step" or repr(float(metrics.get(key, value))) != repr(value)
        ]
        if changed:
            raise InputError(f"the callback {name} gives {changed[0]}, which the run logs itself; choose another name")
        metrics |= added
