"""Lays curves out in a chart's coordinates. The report's template draws them as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

LEFT, RIGHT, TOP, BOTTOM = 66, 368, 10, 170
MOST_POINTS = 600

Points = list[tuple[int, float]]


class Curve(NamedTuple):
    label: str
    colour: int
    dash: int
    points: Points


@dataclass(frozen=True)
class Chart:
    curves: list[tuple[Curve, list[tuple[float, float]]]]  # each with its points' places
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def _thinned(points: Points) -> Points:
    """Keeps the ends, and each stretch's lowest and highest, so that no spike is lost."""
    size = math.ceil(2 * len(points) / MOST_POINTS)
    stretches = [points[start : start + size] for start in range(0, len(points), size)]
    extremes = {pick(stretch, key=lambda point: point[1]) for stretch in stretches for pick in (min, max)}
    return sorted({points[0], points[-1], *extremes})


def _ticks(low: float, high: float, least_step: float = 0) -> tuple[list[float], float]:
    """Round values that span the range, and the step between them."""
    if high - low <= 1e-12 * max(abs(low), abs(high), 1e-280):
        margin = abs(low) / 10 or 1
        low, high = low - margin, high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = max(least_step, next(power * n for n in (1, 2, 5, 10, 20) if (high - low) / (power * n) <= 5))
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)], step


def _axis(
    values: Sequence[float], start: int, end: int, least_step: float = 0
) -> tuple[list[float], list[tuple[float, str]]]:
    """The values' places, and the ticks' with their labels."""
    ticks, step = _ticks(min(values), max(values), least_step)
    digits = max(6, math.ceil(math.log10(max(map(abs, ticks)) / step)) + 1)
    places = [round(start + (end - start) * ((v - ticks[0]) / (ticks[-1] - ticks[0])), 1) for v in (*values, *ticks)]
    return places[: len(values)], list(
        zip(places[len(values) :], (f"{tick:.{digits}g}" for tick in ticks), strict=True)
    )


def lay_out(curves: list[Curve]) -> Chart | None:
    """None if there is nothing finite to draw."""
    finite = [curve._replace(points=[point for point in curve.points if abs(point[1]) < 1e300]) for curve in curves]
    if not (curves := [curve._replace(points=_thinned(curve.points)) for curve in finite if curve.points]):
        return None
    steps, values = zip(*(point for curve in curves for point in curve.points), strict=True)
    (xs, x_ticks), (ys, y_ticks) = _axis(steps, LEFT, RIGHT, least_step=1), _axis(values, BOTTOM, TOP)
    places = zip(xs, ys, strict=True)
    return Chart([(curve, [next(places) for _ in curve.points]) for curve in curves], x_ticks, y_ticks)
