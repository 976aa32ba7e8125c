"""Pairs the rows of two results whose models were given their rows in other orders."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tracediff.align.model import Pair
from tracediff.align.sampling import as_plain_floats
from tracediff.measure.layouts import Slice
from tracediff.measure.view import View

_MOST_ROWS = 2048


def has_moved(pair: Pair, axis: int) -> bool:
    return _start(pair.reference, axis) != _start(pair.candidate, axis)


def is_reordered(outputs: Sequence[Pair]) -> bool:
    places = sorted(
        tuple((view.entry.call or 0, _start(view, 0)) for view in (pair.reference, pair.candidate))
        for pair in outputs
    )
    theirs = [place for _, place in places]
    return theirs != sorted(theirs)


def row_by_row(whole: Pair) -> Iterator[Pair]:
    """Each row with the nearest that is still free."""
    count = whole.reference.shape[0] if whole.reference.shape else 0
    if not (whole.is_measurable and 1 < count <= _MOST_ROWS) or whole.is_sketched:
        return
    views = whole.reference, whole.candidate
    ours, theirs = (as_plain_floats(view.read()).reshape(count, -1) for view in views)
    gaps = np.square(theirs).sum(1) - 2 * ours @ theirs.T
    for row in range(count):
        twin = int(gaps[row].argmin())
        gaps[:, twin] = np.inf
        a, b = (view.then(Slice(0, n, n + 1)) for view, n in zip(views, (row, twin), strict=True))
        yield replace(whole, reference=a, candidate=b, keep=None)


def _start(view: View, axis: int) -> int:
    return sum(step.start for step in view.layout if isinstance(step, Slice) and step.axis == axis)
