"""Shrinks a tensor's errors to a picture. A cell takes its worst element, so none can vanish."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tracediff.explain.axes import Axis
from tracediff.trace.dtypes import Array

LEVELS = 32
MASKED, NOT_FINITE = LEVELS, LEVELS + 1
HIDDEN = -1.0
"""The error of a masked element."""

_TELLING = (Axis.HEIGHT, Axis.WIDTH, Axis.POSITION, Axis.CHANNEL, Axis.HEAD)
_WIDEST_RANGE = 1e3
_FAINT = 100


@dataclass(frozen=True)
class Resolution:
    panels: int
    rows: int
    columns: int


@dataclass(frozen=True)
class Ruler:
    """An axis of the tensor, cut into cells."""

    name: str
    length: int
    cells: int


@dataclass(frozen=True)
class Grid:
    rulers: Sequence[Ruler]
    levels: Array
    """From 0 to LEVELS - 1, or MASKED or NOT_FINITE."""

    @property
    def is_even(self) -> bool:
        """Whether every cell would look much the same."""
        low, high = int(self.levels.min()), int(self.levels.max())
        return high - low <= (LEVELS // 8 if high < LEVELS else 0)


@dataclass(frozen=True)
class HeatMap:
    picture: Grid
    """Panels, rows and columns."""
    strips: Sequence[Grid]
    """One for each axis that the picture leaves out, if the error varies along it."""
    low: float
    high: float
    """The absolute errors of the first and last levels, between which the scale is logarithmic."""


class Shrinker:
    def __init__(self, shape: Sequence[int], axes: Sequence[Axis], most: Resolution) -> None:
        # An axis of length 1 goes in front, to stand in for those that a small tensor lacks.
        self._shape = (1, *(shape or [1]))
        long = [n for n, length in enumerate(self._shape) if length > 1]
        long.sort(key=lambda n: (_rank(axes[n - 1]), -self._shape[n]))
        row, column = [0, 0, *sorted(long[:2])][-2:]
        panel, *others = long[2:] or [0] if most.panels > 1 else [0, *long[2:]]
        panels = min(self._shape[panel], most.panels)
        across = most.columns if panels == 1 else max(2 * most.columns // panels, 32)
        limits = {panel: panels, row: most.rows, column: across}
        names = ["", *(f"axis {n}" if a is Axis.OTHER else str(a) for n, a in enumerate(axes)), ""]
        self._rulers = [
            Ruler(names[n], length, min(length, limits.get(n, most.rows)))
            for n, length in enumerate(self._shape)
        ]
        self._worst = {
            chosen: np.full(math.prod(self._rulers[n].cells for n in chosen), HIDDEN)
            for chosen in [(panel, row, column), *((n,) for n in others)]
        }

    def add(self, start: int, errors: Array) -> None:
        """`errors` is whole rows of the last axis, or a piece of one, from a flat index."""
        *leading, last = self._rulers
        first_row, first_column = divmod(start, last.length)
        columns = _cells(last, first_column + np.arange(errors.shape[1]))
        edges = np.flatnonzero(np.diff(columns, prepend=-1))
        narrowed = np.maximum.reduceat(errors, edges, axis=1)
        indices = np.unravel_index(first_row + np.arange(len(errors)), self._shape[:-1])
        cells = [*(cell[:, None] for cell in map(_cells, leading, indices)), columns[edges]]
        for chosen, worst in self._worst.items():
            places = np.zeros(narrowed.shape, np.intp)
            for axis in chosen:
                places = places * self._rulers[axis].cells + cells[axis]
            np.maximum.at(worst, places.ravel(), narrowed.ravel())

    def result(self, rounding: float, *, agrees: bool) -> HeatMap:
        """An error of the size of `rounding` stays faint, so that only a fault stands out."""
        picture = next(iter(self._worst.values()))
        largest = float(picture[np.isfinite(picture)].max(initial=0.0))
        is_rounding = agrees or not largest or np.inf in picture
        high = max(largest, _FAINT * rounding if is_rounding else 0.0) or 1.0
        low = max(high / _WIDEST_RANGE, 0 if is_rounding else min(rounding, high / 10), math.ulp(0))
        high = max(high, 2 * low)
        first, *strips = (
            Grid([self._rulers[n] for n in chosen], _levels(worst, low, high))
            for chosen, worst in self._worst.items()
        )
        return HeatMap(first, [strip for strip in strips if not strip.is_even], low, high)


def _rank(axis: Axis) -> int:
    return _TELLING.index(axis) if axis in _TELLING else len(_TELLING)


def _cells(ruler: Ruler, indices: Array) -> Array:
    cells: Array = indices * ruler.cells // ruler.length
    return cells


def _levels(errors: Array, low: float, high: float) -> Array:
    shares = np.log(errors.clip(low, high) / low) / math.log(high / low)
    levels: Array = np.rint(shares * (LEVELS - 1)).astype(np.uint8)
    levels[errors == HIDDEN] = MASKED
    levels[errors == np.inf] = NOT_FINITE
    return levels
