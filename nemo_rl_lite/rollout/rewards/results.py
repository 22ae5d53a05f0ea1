"""Reads what a reward function returns."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

from nemo_rl_lite.utils.redaction import excerpt


class BadResult(Exception):
    """A function gave something that is no reward."""

    def __init__(self, value: Any, expected: str = "a finite number") -> None:
        self.given = f"gave {excerpt(value)}"
        self.expected = f"it should give {expected}"
        super().__init__(f"{self.given}; {self.expected}")


class Result(NamedTuple):
    score: float | None  # None if the reward does not apply
    extras: dict[str, float]


def _number(value: Any) -> float | None:
    if getattr(value, "ndim", None) == 0:  # a NumPy or torch scalar
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else None


def as_number(value: Any) -> float:
    number = _number(value)
    if number is None:
        raise BadResult(value)
    return number


def numbers_in(values: Mapping[Any, Any]) -> dict[str, float]:
    read = {str(name): _number(value) for name, value in values.items()}
    return {name: number for name, number in read.items() if number is not None}


def read_result(value: Any, may_be_none: bool) -> Result:
    """Reads a number, or a dict with a "score" and further numbers to log."""
    extras = {}
    if isinstance(value, Mapping):
        if "score" not in value:
            raise BadResult(value, 'a "score" in its dict')
        extras = numbers_in({name: extra for name, extra in value.items() if name != "score"})
        value = value["score"]
    return Result(None if value is None and may_be_none else as_number(value), extras)
