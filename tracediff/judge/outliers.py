"""Counts the elements outside tolerance, where the tolerance was not given element by element."""

from tracediff.judge.model import Ruling, Status
from tracediff.judge.rounding.noise import ERROR
from tracediff.judge.rules.plain import is_discrete
from tracediff.measure.engine import measure
from tracediff.measure.measurement import Closeness


def elements_outside(ruling: Ruling) -> int:
    """An allowance for the whole tensor is known only after it is measured, so this reads again."""
    pair, measured, tolerance = ruling.pair, ruling.measurement, ruling.tolerance
    if tolerance.is_elementwise or tolerance.exact or is_discrete(pair):
        return measured.outside
    if ruling.status is Status.PASS:
        return 0
    if not pair.is_measurable:
        return measured.elements
    relative = tolerance.rel_l2 or next(
        (c.allowed for c in ruling.checks if c.quantity == ERROR), 0
    )
    atol = relative * measured.size if tolerance.max_abs is None else tolerance.max_abs
    return measure(pair.reference, pair.candidate, pair.keep, Closeness(atol)).outside
