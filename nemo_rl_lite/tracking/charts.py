"""Lays curves out in a chart's coordinates. The report's template draws them as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

# The edges of the plot area. As in SVG, y grows downwards.
LEFT = 66
RIGHT = 368
TOP = 10
BOTTOM = 170
MOST_POINTS = 600  # that a curve keeps, besides its two ends
_INTERVALS = 5  # the most tick spacings that the values span
_LARGEST = 1e300  # beyond it, the axis's arithmetic could overflow

Points = list[tuple[int, float]]  # (step, value)


class Curve(NamedTuple):
    label: str
    colour: int
    dash: int
    points: Points


@dataclass(frozen=True)
class Chart:
    curves: list[tuple[Curve, list[tuple[float, float]]]]  # each with its points' (x, y)
    x_ticks: list[tuple[float, str]]  # (coordinate, label)
    y_ticks: list[tuple[float, str]]


def _downsample(points: Points) -> Points:
    """Keeps the ends, and each window's lowest and highest point, so that no spike is lost."""
    size = math.ceil(2 * len(points) / MOST_POINTS)
    kept = {points[0], points[-1]}
    for start in range(0, len(points), size):
        window = points[start : start + size]
        kept.add(min(window, key=lambda point: point[1]))
        kept.add(max(window, key=lambda point: point[1]))
    return sorted(kept)


def _ticks(low: float, high: float, min_spacing: float) -> tuple[list[float], float]:
    """Returns round values that span the range, and the spacing between them."""
    is_flat = high - low <= 1e-12 * max(abs(low), abs(high), 1e-280)
    if is_flat:
        margin = abs(low) / 10 or 1
        low -= margin
        high += margin
    span = high - low
    power = 10.0 ** math.floor(math.log10(span / _INTERVALS))
    round_spacings = [power * factor for factor in (1, 2, 5, 10, 20)]
    finest = next(spacing for spacing in round_spacings if span / spacing <= _INTERVALS)
    spacing = max(min_spacing, finest)
    multiples = range(math.floor(low / spacing), math.ceil(high / spacing) + 1)
    return [multiple * spacing for multiple in multiples], spacing


class _Axis:
    """Maps a range of values to the coordinates from `start` to `end`."""

    def __init__(self, values: Sequence[float], start: int, end: int, min_spacing: float = 0) -> None:
        self._start = start
        self._end = end
        self._ticks, self._spacing = _ticks(min(values), max(values), min_spacing)

    def coordinate(self, value: float) -> float:
        fraction = (value - self._ticks[0]) / (self._ticks[-1] - self._ticks[0])
        return round(self._start + (self._end - self._start) * fraction, 1)

    def labelled_ticks(self) -> list[tuple[float, str]]:
        """Returns each tick's coordinate, and a label with enough digits to tell it from the next."""
        largest = max(abs(tick) for tick in self._ticks)
        digits = max(6, math.ceil(math.log10(largest / self._spacing)) + 1)
        return [(self.coordinate(tick), f"{tick:.{digits}g}") for tick in self._ticks]


def lay_out(curves: list[Curve]) -> Chart | None:
    """Places the curves on shared axes. Returns None if they have no finite point."""
    drawn = []
    for curve in curves:
        finite = [(step, value) for step, value in curve.points if abs(value) < _LARGEST]
        if finite:
            drawn.append(curve._replace(points=_downsample(finite)))
    if not drawn:
        return None

    points = [point for curve in drawn for point in curve.points]
    x_axis = _Axis([step for step, _ in points], LEFT, RIGHT, min_spacing=1)
    y_axis = _Axis([value for _, value in points], BOTTOM, TOP)
    placed = []
    for curve in drawn:
        coordinates = [(x_axis.coordinate(step), y_axis.coordinate(value)) for step, value in curve.points]
        placed.append((curve, coordinates))
    return Chart(placed, x_axis.labelled_ticks(), y_axis.labelled_ticks())
