"""Checks one step of a weight element by element, as after minus before.

Adam gives even a gradient of pure noise a full step, so no one figure fits a whole update. Each
element is allowed the error of its own gradient and state.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tracediff.align.model import Pair
from tracediff.judge import tuning
from tracediff.judge.context import PairContext, have_same_shape
from tracediff.judge.model import Check, Quantity, Reason
from tracediff.judge.noise.allowance import Allowance, TermName, term
from tracediff.judge.noise.precision import stored_eps, underflow
from tracediff.judge.noise.training import gradient_error
from tracediff.measure.layouts import Shape
from tracediff.measure.values import Change, change_between, known_blocks
from tracediff.trace.dtypes import Array


@dataclass(frozen=True)
class _Counts:
    """What became of the elements of one update."""

    moved: int
    """Those that changed on either side."""
    unexplained: int
    """Those whose steps differ by more than their gradients and rounding account for."""
    is_beyond_flips: bool
    """Whether some differ by more than a reversed step, or fill most of a row or a column."""
    sure_error: float
    """An error this large in any one element is beyond a reversed step."""


def update_checks(context: PairContext, allowance: Allowance) -> list[Check]:
    """Counts the elements that are beyond `allowance`, which is a share of each one's step."""
    history, pair, before = context.history, context.pair, context.earlier.pair
    drivers = [
        ruling.pair
        for ruling in context.drivers
        if ruling.is_rounding or ruling.is_excused_as(Reason.ZERO_GRADIENT)
        if have_same_shape(ruling.pair, pair)
    ]
    is_sampled = any(own.is_sampled for own in (before, pair, *drivers))
    change, error = change_between(before.views, pair.views), gradient_error(history, before)
    rates = history.learning_rates(pair, context.update_step)
    rate = abs(rates[0]) if rates else 0.0
    counts = _count(before, pair, drivers, change, allowance.limit.typical, rate)
    check = Check(
        Quantity.UPDATED_ELEMENTS,
        counts.unexplained,
        _allowed_flips(counts, error, is_sampled=is_sampled),
        allowance,
        facts={"moved": counts.moved, "is_sampled": is_sampled},
    )
    if check.holds and is_sampled and counts.moved < tuning.LEAST_SAMPLED_MOVES:
        check = _sparse_update_check(change, error, stored_eps(pair) * context.measured.size)
    catches = counts.sure_error / (context.measured.size or 1.0)
    return [check.replace(error=change.relative_error, catches=catches)]


def _allowed_flips(counts: _Counts, error: float, *, is_sampled: bool) -> int:
    """An optimizer that takes a sign moves a few elements the other way for any error at all."""
    if counts.is_beyond_flips:
        return 0
    share = max(tuning.LEAST_FLIPPED_SHARE, min(2 * error, tuning.MOST_FLIPPED_SHARE))
    allowed = int(share * counts.moved)
    return allowed + (math.ceil(tuning.DEVIATIONS * math.sqrt(allowed + 1)) if is_sampled else 0)


def _sparse_update_check(change: Change, error: float, rounding: float) -> Check:
    """The update's error as a whole, for one so sparse that a sample misses it."""
    allowance = term(TermName.GRADIENT_ERROR, tuning.UPDATE_GAIN * math.sqrt(error))
    allowance = allowance.plus(TermName.ROUNDING, change.size and 2 * rounding / change.size)
    return Check.within(allowance, Quantity.UPDATE_ERROR, change.relative_error)


def _count(
    before: Pair, after: Pair, drivers: Sequence[Pair], change: Change, noise: float, rate: float
) -> _Counts:
    """`noise` is the share of its step that any element may be off by. `rate` is a full step."""
    views = [view for pair in (before, after, *drivers) for view in pair.views]
    is_sampled = any(view.is_sampled for view in views)
    parts = 2 if after.reference.dtype.kind == "complex" and not is_sampled else 1
    eps = max(stored_eps(before), stored_eps(after))
    # The candidate's own step must not widen its allowance without bound.
    longest = tuning.REVERSED_STEP_GAIN * max(change.largest, change.reference_size, rate)
    usual = min(change.reference_size, change.candidate_size)
    lines = _Lines(() if is_sampled or not drivers else after.reference.shape)
    moved = unexplained = start = 0
    has_wild, most_slack = False, 0.0
    for a0, b0, a1, b1, *driving in known_blocks(*views):
        ref, cand = a1 - a0, b1 - b0
        share = np.full(ref.shape, noise)
        for a, b in zip(driving[::2], driving[1::2], strict=True):
            largest = np.maximum(np.maximum(np.abs(a), np.abs(b)), np.finfo(float).tiny)
            share = np.maximum(share, tuning.UPDATE_GAIN * np.abs(a - b) / largest)
        step = np.maximum(np.maximum(np.abs(ref), np.abs(cand)), usual)
        rounding = tuning.UPDATE_ROUNDING * eps * np.maximum(np.abs(a0), np.abs(a1))
        slack = rounding + underflow(after)
        most_slack = max(most_slack, float((slack + np.abs(b0 - a0)).max(initial=0)))
        beyond = np.abs(cand - ref) - (np.minimum(share * step, longest) + slack)
        reversed_step = tuning.REVERSED_STEP_GAIN * np.maximum(np.abs(ref), change.reference_size)
        moved += int(np.count_nonzero((ref != 0) | (cand != 0)))
        unexplained += int(np.count_nonzero(beyond > 0))
        has_wild |= bool((beyond > reversed_step).any())
        lines.add(start + np.flatnonzero(beyond > 0) // parts)
        start += ref.size // parts
    return _Counts(moved, unexplained, has_wild or lines.has_full(parts), 2 * longest + most_slack)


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

    def has_full(self, parts: int) -> bool:
        """Whether most of some row or column was counted, as rounding never has it."""
        lengths = (
            (counts, self._size * parts // (counts.size or 1))
            for counts in (self._rows, self._columns)
        )
        long_enough = ((counts, n) for counts, n in lengths if n >= tuning.LEAST_FOR_PATTERN)
        return any((2 * counts > length).any() for counts, length in long_enough)
