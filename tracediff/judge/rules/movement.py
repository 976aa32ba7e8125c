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
from tracediff.measure.sketches.frames import projections
from tracediff.measure.sketches.samples import is_sketched, known_values
from tracediff.trace.dtypes import Array

_GROWTH = 4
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
    is_sampled: bool = False
    """Whether the counts are of a sketch's sample, and the sizes estimated."""

    @property
    def relative_error(self) -> float:
        return self.error_size and self.error_size / max(self.reference_size, self.candidate_size)


def measure_movement(before: Pair, after: Pair, drivers: Sequence[Pair], noise: float) -> Movement:
    """`drivers` are the gradient and the state. `noise` is the error that any element may have.

    Adam gives a tiny gradient a full-sized update, so each element is allowed its own error.
    """
    squares = np.zeros(3)
    for a0, b0, a1, b1 in _blocks([before, after]):
        squares += [np.square(x).sum() for x in (a1 - a0, b1 - b0, (b1 - b0) - (a1 - a0))]
    sizes = [math.sqrt(total / max(after.reference.size, 1)) for total in squares]
    is_sampled = any(pair.is_sketched for pair in (before, after, *drivers))
    if before.is_sketched and after.is_sketched:
        sizes = _estimated_sizes(before, after)
    eps = max(stored_eps(before), stored_eps(after))
    moved = unexplained = 0
    for a0, b0, a1, b1, *driving in _blocks([before, after, *drivers]):
        ours, theirs = a1 - a0, b1 - b0
        share = np.full(ours.shape, noise)
        for a, b in zip(driving[::2], driving[1::2], strict=True):
            largest = np.maximum(np.maximum(np.abs(a), np.abs(b)), np.finfo(float).tiny)
            share = np.maximum(share, _GROWTH * np.abs(a - b) / largest)
        step = np.maximum(np.maximum(np.abs(ours), np.abs(theirs)), min(sizes[:2]))
        rounding = 1.5 * eps * np.maximum(np.abs(a0), np.abs(a1)) + underflow(after)
        allowed = share * step + rounding + _DECAY * np.abs(b0 - a0)
        moved += int(np.count_nonzero((ours != 0) | (theirs != 0)))
        unexplained += int(np.count_nonzero(np.abs(theirs - ours) > allowed))
    return Movement(sizes[0], sizes[1], sizes[2], moved, unexplained, is_sampled)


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
        yield list(map(finite_floats, blocks))
