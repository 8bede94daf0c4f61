"""Where the points and ticks of a line chart go, in the view box of the report's SVG."""

import math
from dataclasses import dataclass

import numpy as np

Series = list[tuple[float, float]]

_LEFT, _PLOT_WIDTH = 52, 376
_TOP, _PLOT_HEIGHT = 10, 166
_MAX_POINTS = 400


@dataclass(frozen=True)
class Chart:
    title: str
    x_ticks: list[tuple[float, int]]
    y_ticks: list[tuple[float, str]]
    lines: dict[str, Series]


def chart(title: str, lines: dict[str, Series], logarithmic: bool = False) -> Chart | None:
    if not (lines := {name: _thinned(points) for name, points in lines.items() if points}):
        return None
    everything = np.concatenate([np.array(points) for points in lines.values()])
    logarithmic = logarithmic and bool(everything[:, 1].min() > 0)
    last = max(everything[:, 0].max(), 1)
    heights = np.log(everything[:, 1]) if logarithmic else everything[:, 1]
    low, high = heights.min() if logarithmic else min(heights.min(), 0), heights.max()
    low, high = (low, high) if high > low else (low - math.log(2), high + math.log(2))

    def x(step: float) -> float:
        return round(_LEFT + step / last * _PLOT_WIDTH, 1)

    def y(height: float) -> float:
        return round(_TOP + (high - height) / (high - low) * _PLOT_HEIGHT, 1)

    def label(height: float) -> str:
        value = math.exp(height) if logarithmic else height
        return f"{value:.0f}" if 100 <= value < 1e7 else f"{value:.3g}"

    return Chart(
        title,
        [(x(step), int(step)) for step in np.unique(np.linspace(0, last, 5).round())],
        [(y(height), label(height)) for height in np.linspace(low, high, 5)],
        {
            name: [(x(step), y(math.log(value) if logarithmic else value)) for step, value in points]
            for name, points in lines.items()
        },
    )


def _thinned(points: Series) -> Series:
    """The lowest and highest point of each stretch, so that a spike stays visible."""
    if len(points) <= _MAX_POINTS:
        return points
    stretches = np.array_split(np.array(points), _MAX_POINTS // 2)
    return [
        tuple(part[at]) for part in stretches for at in sorted({part[:, 1].argmin(), part[:, 1].argmax()})
    ]
