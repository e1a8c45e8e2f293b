"""Average curves over seeds, and lay out the line charts that `templates/chart.html` draws as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

type Points = Sequence[tuple[float, float]]  # by ascending x


@dataclass
class Series:
    line: Points
    band: Points  # a polygon: the upper edge, then the lower edge in reverse; empty for one seed


def average_curves(curves: Sequence[Points]) -> Series:
    """Return the mean of `curves` and a band of one standard deviation, over the range of x that they all cover.

    Seeds can log at different steps, so each curve is interpolated. Beyond the shortest curve, the mean would be
    biased toward the seeds that didn't stop early.
    """
    if not all(curves):
        return Series([], [])
    start, end = max(curve[0][0] for curve in curves), min(curve[-1][0] for curve in curves)
    steps = sorted({x for curve in curves for x, _ in curve if start <= x <= end})
    values = np.array([np.interp(steps, *np.transpose(curve)) for curve in curves])  # [seeds, steps]
    means = values.mean(0)
    line = list(zip(steps, means.tolist(), strict=True))
    if len(curves) == 1:
        return Series(line, [])
    deviations = values.std(0, ddof=1)
    upper, lower = (list(zip(steps, edge.tolist(), strict=True)) for edge in (means + deviations, means - deviations))
    return Series(line, upper + lower[::-1])


class LineChart:
    """A chart in pixel coordinates. Each tick is a pair of its value and its position."""

    width, height = 540, 380
    left, right, top, bottom = 48, 520, 12, 340  # the edges of the plot area

    def __init__(self, title: str, x_label: str, series: Sequence[Series]) -> None:
        points = [point for item in series for point in (*item.line, *item.band)]
        x_axis = _Axis(_compute_ticks([0, *(x for x, _ in points)]), self.left, self.right)
        y_axis = _Axis(_compute_ticks([y for _, y in points]), self.bottom, self.top)

        def to_pixels(points: Points) -> Points:
            return [(x_axis.to_pixels(x), y_axis.to_pixels(y)) for x, y in points]

        self.title, self.x_label = title, x_label
        self.x_ticks = [(value, x_axis.to_pixels(value)) for value in x_axis.ticks]
        self.y_ticks = [(value, y_axis.to_pixels(value)) for value in y_axis.ticks]
        self.series = [Series(to_pixels(item.line), to_pixels(item.band)) for item in series]


@dataclass
class _Axis:
    ticks: list[float]
    start_pixel: int
    end_pixel: int

    def to_pixels(self, value: float) -> float:
        ratio = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start_pixel + ratio * (self.end_pixel - self.start_pixel), 1)


def _compute_ticks(values: Sequence[float]) -> list[float]:
    """Return at least two evenly spaced round numbers that enclose `values`."""
    low, high = min(values), max(values)
    min_step = (high - low or 1) / 6
    magnitude = 10 ** math.floor(math.log10(min_step))
    step = next(multiplier * magnitude for multiplier in (1, 2, 5, 10) if multiplier * magnitude >= min_step)
    first_index = math.floor(low / step)
    last_index = max(math.ceil(high / step), first_index + 1)
    return [index * step for index in range(first_index, last_index + 1)]
