"""Judges what a lone kernel's backward pass returns, by that one call and by no other case."""

import math

import numpy as np

from tracediff.judge import tuning
from tracediff.judge.checks import row_checks
from tracediff.judge.context import PairContext
from tracediff.judge.history import History, remembered
from tracediff.judge.model import Check, Excuse, Reason
from tracediff.judge.noise.allowance import Allowance, Noise, TermName, term
from tracediff.judge.noise.precision import is_low, underflow
from tracediff.judge.noise.rounding import after_one_call, after_one_kernel, least_noise
from tracediff.measure.measurement import Measurement, Rows
from tracediff.trace.model import Role

_KINKED = {"relu", "relu6", "leaky_relu", "hardtanh", "clip", "abs", "maximum", "minimum", "where"}


def of_gradient(context: PairContext) -> Allowance:
    """What one kernel leaves, or what it may make of the error that it was given."""
    return after_one_kernel(context.eps).at_least(after_one_call(_given(context), context.eps))


def least_of_gradient(context: PairContext) -> Allowance:
    """The floor under measured noise."""
    if not is_low(context.eps):
        return of_gradient(context)
    own = term(TermName.ROUNDING, least_noise(context.eps))
    return own.at_least(_given(context)).times(TermName.BACKWARD, tuning.LEAST_CALL_GAIN)


def _given(context: PairContext) -> Allowance:
    """The error of the call's inputs, and of the gradients that entered it."""
    noise = Noise()
    for ruling in context.of_own_call:
        if ruling.entry.role in (Role.INPUT, Role.OUTPUT_GRADIENT) and ruling.is_rounding:
            noise |= Noise.seen_in(ruling.measurement)
    return term(TermName.INPUT_ERROR, noise)


def gradient_checks(context: PairContext, allowance: Allowance) -> list[Check]:
    """By rows. A small row has mostly cancelled, so it may have the error of a usual one."""
    measured = context.measured
    usual = np.linalg.norm(measured.rows.sizes) / math.sqrt(len(measured.rows) or 1)
    rows = Rows.of(measured.rows.errors, np.maximum(measured.rows.sizes, usual))
    return row_checks(allowance, context.pair, measured.replace(rows=rows))


def zero_gradient(context: PairContext, allowance: Allowance) -> Excuse | None:
    """A gradient that cancels. Times its input, its terms are as large as those of the loss."""
    sizes: dict[int | None, Measurement] = {r.entry.id: r.measurement for r in context.of_own_call}
    entering = (r for r in context.of_own_call if r.entry.role is Role.OUTPUT_GRADIENT)
    pairs = ((r.measurement, sizes.get(r.entry.origin)) for r in entering)
    loss = math.hypot(*(g.size * y.size * math.sqrt(y.elements) for g, y in pairs if y))
    own = sizes.get(context.entry.origin)
    terms = loss / (own.size * math.sqrt(own.elements)) if own and own.size else 0.0
    rounding = after_one_kernel(context.eps).limit.typical * terms + underflow(context.pair)
    measured = context.measured
    is_zero = measured.size <= rounding and measured.reference_size <= measured.error_size * 2
    is_zero &= bool(measured.candidate_size) or measured.size <= rounding * context.eps
    return Excuse.of_whole(Reason.ZERO_GRADIENT, context.entry) if is_zero else None


def within_floor(context: PairContext, allowance: Allowance) -> Excuse | None:
    """An error that one rounding of a swept case's inputs gave the reference too."""
    measured, floor = context.measured, context.entry.floor
    if floor is None or context.difference or not measured.elements:
        return None
    typical, largest = floor
    by_chance = 1 + tuning.DEVIATIONS / math.sqrt(measured.elements)
    is_within = measured.error_size <= by_chance * typical
    is_within &= measured.max_abs <= (1 + tuning.DEVIATIONS) * largest
    return Excuse.of_whole(Reason.WITHIN_FLOOR, context.entry) if is_within else None


def may_have_crossed_a_kink(context: PairContext) -> bool:
    """Whether a kernel has a ReLU or the like, and its gradient is off by a few crossings."""
    most = tuning.KERNEL_KINKS * math.sqrt(after_one_kernel(context.eps).limit.typical)
    return context.measured.relative_error <= most and _has_kinks(context.history)


@remembered
def _has_kinks(history: History) -> bool:
    return any(operation.name in _KINKED for operation in history.reference.graph)
