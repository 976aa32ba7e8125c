"""Measures how two copies of a weight moved, as after minus before, a block at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tracediff.align.model import Pair
from tracediff.judge.rounding.precision import stored_eps, underflow
from tracediff.measure.engine import BLOCK
from tracediff.measure.floats import finite_floats
from tracediff.measure.gathering import in_blocks
from tracediff.measure.layouts import Shape
from tracediff.measure.sketches.frames import projections
from tracediff.measure.sketches.samples import is_sketched, known_values
from tracediff.trace.dtypes import Array

_GROWTH = 4
_REVERSED = 3
_SHORTEST_LINE = 8
_DECAY = 0.01
"""The most of a weight's earlier drift that weight decay may turn into a different update."""


@dataclass(frozen=True)
class Movement:
    reference_size: float
    candidate_size: float
    error_size: float
    moved: int
    """Elements that changed on either side."""
    unexplained: int
    """Elements whose updates differ by more than their gradients and rounding account for."""
    wild: int
    """Of those, the ones that not even a reversed step would account for."""
    whole_lines: int
    """The rows and columns in which most elements are unexplained, as rounding never has them."""
    sure_error: float
    """An error this large in any one element is wild."""
    is_sampled: bool = False
    """Whether the counts are of a sketch's sample, and the sizes estimated."""

    @property
    def relative_error(self) -> float:
        return self.error_size and self.error_size / max(self.reference_size, self.candidate_size)


def measure_movement(
    before: Pair, after: Pair, drivers: Sequence[Pair], noise: float, rate: float
) -> Movement:
    """`drivers` are the gradient and the state. `noise` is the error that any element may have.

    Adam gives a tiny gradient a full-sized update, so each element is allowed its own error.
    `rate` is the learning rate, and so about the size of such an update.
    """
    squares, longest = np.zeros(3), 0.0
    for a0, b0, a1, b1 in _blocks([before, after]):
        longest = max(longest, float(np.abs(a1 - a0).max(initial=0)))
        squares += [np.square(x).sum() for x in (a1 - a0, b1 - b0, (b1 - b0) - (a1 - a0))]
    sizes = [math.sqrt(total / max(after.reference.size, 1)) for total in squares]
    is_sampled = any(pair.is_sketched for pair in (before, after, *drivers))
    if before.is_sketched and after.is_sketched:
        sizes = _estimated_sizes(before, after)
    parts = 2 if after.reference.dtype.kind == "complex" and not is_sampled else 1
    eps = max(stored_eps(before), stored_eps(after))
    moved = unexplained = wild = start = 0
    # The candidate's own step must not widen its allowance without bound.
    longest, most_slack = _REVERSED * max(longest, sizes[0], rate), 0.0
    lines = _Lines(() if is_sampled or not drivers else after.reference.shape)
    for a0, b0, a1, b1, *driving in _blocks([before, after, *drivers]):
        ours, theirs = a1 - a0, b1 - b0
        share = np.full(ours.shape, noise)
        for a, b in zip(driving[::2], driving[1::2], strict=True):
            largest = np.maximum(np.maximum(np.abs(a), np.abs(b)), np.finfo(float).tiny)
            share = np.maximum(share, _GROWTH * np.abs(a - b) / largest)
        step = np.maximum(np.maximum(np.abs(ours), np.abs(theirs)), min(sizes[:2]))
        rounding = 1.5 * eps * np.maximum(np.abs(a0), np.abs(a1)) + underflow(after)
        slack = rounding + _DECAY * np.abs(b0 - a0)
        allowed = np.minimum(share * step, longest) + slack
        most_slack = max(most_slack, float((slack + np.abs(b0 - a0)).max(initial=0)))
        moved += int(np.count_nonzero((ours != 0) | (theirs != 0)))
        beyond = np.abs(theirs - ours) - allowed
        unexplained += int(np.count_nonzero(beyond > 0))
        wild += int(np.count_nonzero(beyond > _REVERSED * np.maximum(np.abs(ours), sizes[0])))
        lines.add(start + np.flatnonzero(beyond > 0) // parts)
        start += ours.size // parts
    return Movement(
        *(sizes[0], sizes[1], sizes[2]),
        *(moved, unexplained, wild, lines.count(parts)),
        sure_error=2 * longest + most_slack,
        is_sampled=is_sampled,
    )


class _Lines:
    """Counts elements by their place along the first axis, and along the last."""

    def __init__(self, shape: Shape) -> None:
        self._size = math.prod(shape)
        self._rows, self._columns = (
            np.zeros(shape[n] if len(shape) > 1 else 0, int) for n in (0, -1)
        )

    def add(self, positions: Array) -> None:
        if self._rows.size and positions.size:
            np.add.at(self._rows, positions // (self._size // self._rows.size), 1)
            np.add.at(self._columns, positions % self._columns.size, 1)

    def count(self, parts: int) -> int:
        lengths = (
            (counts, self._size * parts // (counts.size or 1))
            for counts in (self._rows, self._columns)
        )
        return sum(int((2 * counts > n).sum()) for counts, n in lengths if n >= _SHORTEST_LINE)


def _estimated_sizes(before: Pair, after: Pair) -> list[float]:
    """Projections are linear, so their differences are the projections of the updates."""
    a0, b0, a1, b1 = (
        side.sums * side.scale
        for pair in (before, after)
        for side in projections(pair.reference, pair.candidate)[1:]
    )
    moves = a1 - a0, b1 - b0, (b1 - b0) - (a1 - a0)
    return [float(np.linalg.norm(move)) / math.sqrt(after.reference.size) for move in moves]


def _blocks(pairs: Sequence[Pair]) -> Iterator[list[Array]]:
    views = [view for pair in pairs for view in (pair.reference, pair.candidate)]
    if is_sketched(*views):
        yield list(map(finite_floats, known_values(*views)))
        return
    for blocks in zip(*(in_blocks(view.elements(), BLOCK) for view in views), strict=True):
        if any(map(np.iscomplexobj, blocks)):
            blocks = tuple(np.ascontiguousarray(x, np.complex128).view(np.float64) for x in blocks)
        yield list(map(finite_floats, blocks))
