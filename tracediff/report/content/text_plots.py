"""Small plots made of characters."""

import math
from collections.abc import Iterator, Sequence
from statistics import median

import numpy as np

from tracediff.judge.model import Ruling
from tracediff.report.figures.courses import Course, Point
from tracediff.report.figures.distributions import Distributions
from tracediff.report.figures.heat import LEVELS, Grid, HeatMap, Resolution, Ruler

RESOLUTION = Resolution(panels=1, rows=24, columns=64)

_BARS = " ▁▂▃▄▅▆▇█"
_SHADES = "·░▒▓█"
_SPECIAL = " !"
"""For a masked cell, and for one that holds a NaN or an infinity."""
_HEIGHT, _WIDTH = 4, 64
_MARGIN = 7


def course_plot(course: Course, first: Ruling | None) -> Iterator[str]:
    """Each column shows the worst of its tensors, on a log scale."""
    points, (low, high) = course.points, course.decades
    width = min(len(points), _WIDTH)
    columns: list[list[Point]] = [[] for _ in range(width)]
    for number, point in enumerate(points):
        columns[number * width // len(points)].append(point)

    def eighths(error: float) -> int:
        share = (math.log10(error) - low) / (high - low) if error else 0.0
        return max(round(min(max(share, 0), 1) * 8 * _HEIGHT), error > 0)

    bars = [eighths(max(point.error for point in column)) for column in columns]
    allowances = [point.allowed for point in points if point.allowed]
    limit = median(allowances) if allowances else None
    for row in reversed(range(_HEIGHT)):
        is_limit = limit is not None and (eighths(limit) - 1) // 8 == row
        cells = "".join(_BARS[min(max(bar - 8 * row, 0), 8)] for bar in bars)
        label = {_HEIGHT - 1: f"{10.0**high:.0e}", 0: f"{10.0**low:.0e}"}.get(row, "")
        cells = f"{cells.replace(' ', '·')} {limit:.0e}" if is_limit else cells
        yield f"{label:>{_MARGIN - 2}} │{cells}{' allowed' if is_limit else ''}".rstrip()
    caption = f"error through the {course.title.lower()}"
    if (place := course.place_of(first)) is None:
        yield " " * _MARGIN + caption
    elif (column := place * width // len(points)) > len(caption):
        yield f"{' ' * _MARGIN}{caption:<{column}}▲ first"
    else:
        yield f"{' ' * (_MARGIN + column)}▲ first; {caption}"


def heat_plot(heat: HeatMap) -> Iterator[str]:
    _, rows, columns = heat.picture.rulers
    across = " by ".join(_described(ruler) for ruler in (rows, columns) if ruler.length > 1)
    scale = f"{_SHADES[0]} {heat.low:.0e} or less, {_SHADES[-1]} {heat.high:.1e}, ! not finite"
    yield f"largest error{across and ', '}{across}  ({scale})"
    for number, levels in enumerate(heat.picture.levels.reshape(rows.cells, -1)):
        yield f"{-(-number * rows.length // rows.cells):>{_MARGIN - 2}} │{_shaded(levels.tolist())}"
    yield from map(_strip, heat.strips)


def histogram_plot(values: Distributions) -> Iterator[str]:
    """On a log scale, so that a tail shows."""
    heights = np.ceil(8 * (np.log1p(values.sides) / np.log1p(values.sides.max()))).astype(int)
    for side, bars in zip(("reference", "candidate"), heights, strict=True):
        yield f"{side:<10}{values.low:.4g} │{''.join(_BARS[n] for n in bars)}│ {values.high:.4g}"


def _strip(strip: Grid) -> str:
    return f"by {_described(strip.rulers[0])}: {_shaded(strip.levels.tolist())}"


def _described(ruler: Ruler) -> str:
    return f"{ruler.name} ({ruler.length:,})"


def _shaded(levels: Sequence[int]) -> str:
    return "".join(
        _SHADES[level * len(_SHADES) // LEVELS] if level < LEVELS else _SPECIAL[level - LEVELS]
        for level in levels
    )
