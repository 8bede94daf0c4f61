"""Line charts as inline SVG."""

import math
from html import escape

import numpy as np

Series = list[tuple[float, float]]

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 440, 200, 52, 12, 10, 24
_MAX_POINTS = 400


def chart(title: str, lines: dict[str, Series], logarithmic: bool = False) -> str:
    if not (lines := {name: _thinned(points) for name, points in lines.items() if points}):
        return ""
    everything = np.concatenate([np.array(points) for points in lines.values()])
    logarithmic = logarithmic and bool(everything[:, 1].min() > 0)
    last, heights = (
        max(everything[:, 0].max(), 1),
        np.log(everything[:, 1]) if logarithmic else everything[:, 1],
    )
    low, high = heights.min() if logarithmic else min(heights.min(), 0), heights.max()
    low, high = (low, high) if high > low else (low - math.log(2), high + math.log(2))

    def x(step: float) -> float:
        return _LEFT + step / last * (_WIDTH - _LEFT - _RIGHT)

    def y(height: float) -> float:
        return _TOP + (high - height) / (high - low) * (_HEIGHT - _TOP - _BOTTOM)

    shapes = []
    for height in np.linspace(low, high, 5):
        value = math.exp(height) if logarithmic else height
        label = f"{value:.0f}" if 100 <= value < 1e7 else f"{value:.3g}"
        shapes.append(f'<path class="grid" d="M{_LEFT} {y(height):.1f}H{_WIDTH - _RIGHT}"/>')
        shapes.append(f'<text x="{_LEFT - 6}" y="{y(height) + 4:.1f}" text-anchor="end">{label}</text>')
    for step in np.unique(np.linspace(0, last, 5).round()):
        shapes.append(f'<text x="{x(step):.1f}" y="{_HEIGHT - 6}" text-anchor="middle">{step:.0f}</text>')
    for number, points in enumerate(lines.values()):
        placed = [(x(step), y(math.log(value) if logarithmic else value)) for step, value in points]
        path = " ".join(f"{across:.1f},{down:.1f}" for across, down in placed)
        shapes.append(f'<polyline class="line{number}" points="{path}"/>')
        if len(placed) < 25:
            shapes += [f'<circle class="line{number}" cx="{a:.1f}" cy="{b:.1f}" r="2"/>' for a, b in placed]
    legend = "".join(f' <span class="key{n}">{escape(name)}</span>' for n, name in enumerate(lines) if name)
    return (
        f"<figure><figcaption><b>{escape(title)}</b>{legend}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)} by step">'
        f"{''.join(shapes)}</svg></figure>"
    )


def _thinned(points: Series) -> Series:
    """The lowest and highest point of each stretch, so that a spike stays visible."""
    if len(points) <= _MAX_POINTS:
        return points
    stretches = np.array_split(np.array(points), _MAX_POINTS // 2)
    return [
        tuple(part[at]) for part in stretches for at in sorted({part[:, 1].argmin(), part[:, 1].argmax()})
    ]
