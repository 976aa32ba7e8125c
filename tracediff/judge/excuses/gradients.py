"""Excuses a gradient that is nothing but rounding or that nothing uses, and its effects."""

import math
from statistics import median

from tracediff.judge import tuning
from tracediff.judge.context import PairContext
from tracediff.judge.history import History, remembered
from tracediff.judge.model import Excuse, Reason
from tracediff.judge.noise.allowance import Allowance, scale_error
from tracediff.judge.noise.precision import FLOAT32_EPS, underflow
from tracediff.judge.noise.training import forward_error
from tracediff.measure.values import change_between
from tracediff.trace.model import Role
from tracediff.trace.stages import Stage


def zero_gradient(context: PairContext, allowance: Allowance) -> Excuse | None:
    """A gradient that cancels to zero, and keeps the rounding of terms like its neighbours."""
    history, pair, entry = context.history, context.pair, context.entry
    rounding = underflow(pair)
    if entry.role is Role.GRADIENT:
        noise = forward_error(history, pair)
        # Where rounding is coarse, a wider reach would cover real gradients.
        is_coarse = noise > tuning.LEAST_COARSE_ERROR
        reach = tuning.COARSE_NEIGHBOUR_SHARE if is_coarse else tuning.FINE_NEIGHBOUR_SHARE
        nearby = max(history.module_size(pair), reach * _usual_gradient(history, entry.step))
        share = tuning.ZERO_GRADIENT_GAIN * max(noise, tuning.ARITHMETIC_ROUNDING * FLOAT32_EPS)
        rounding += min(share, tuning.MOST_ZERO_GRADIENT_SHARE) * nearby
    is_zero = context.measured.error_size <= rounding and not _is_negated(context)
    return Excuse.of_whole(Reason.ZERO_GRADIENT, entry) if is_zero else None


def _is_negated(context: PairContext) -> bool:
    """Whether the candidate's gradient is about the negative of the reference's.

    That is a wrong sign: noise would not match in both direction and size.
    """
    measured, least = context.measured, tuning.LEAST_REVERSED_COSINE
    is_opposite = (measured.cosine or 0) < -least and scale_error(measured) < 1 - least
    return is_opposite and measured.elements >= tuning.LEAST_ELEMENTS_FOR_SCALE


@remembered
def _usual_gradient(history: History, step: int) -> float:
    """The median size of a step's gradients."""
    sizes = [
        measured.size
        for pair, measured in history.measured.items()
        if (pair.reference.entry.step, pair.reference.entry.role) == (step, Role.GRADIENT)
    ]
    return median(filter(None, sizes)) if any(sizes) else 0.0


def zero_named_gradient(context: PairContext, allowance: Allowance) -> Excuse | None:
    """The same for a gradient with only a name, beside the largest of its module."""
    share = tuning.NAMED_ZERO_SHARE * allowance.limit.typical
    share = min(share, tuning.MOST_NAMED_ZERO_SHARE)
    rounding = share * context.history.module_size(context.pair) + underflow(context.pair)
    is_zero = context.measured.size <= rounding
    return Excuse.of_whole(Reason.ZERO_GRADIENT, context.entry) if is_zero else None


def state_of_zero_gradient(context: PairContext, allowance: Allowance) -> Excuse | None:
    """An optimizer's state, in a step in which its gradient was nothing but rounding."""
    is_zero = _has_zero_gradient(context)
    return Excuse.of_whole(Reason.ZERO_GRADIENT, context.entry) if is_zero else None


def update_by_zero_gradient(context: PairContext, allowance: Allowance) -> Excuse | None:
    """An update by such a gradient, if it is no more than the few full steps that noise gets."""
    if not _has_zero_gradient(context):
        return None
    change = change_between(context.earlier.pair.views, context.pair.views)
    rates = context.history.learning_rates(context.pair, context.update_step)
    step = max(change.reference_size, abs(rates[0])) if rates else math.inf
    is_small = change.error_size <= tuning.NOISY_STEPS * step
    return Excuse.of_whole(Reason.ZERO_GRADIENT, context.entry) if is_small else None


def _has_zero_gradient(context: PairContext) -> bool:
    entry = context.entry
    step = entry.step - 1 if entry.stage is Stage.PARAMETERS else entry.step
    gradients = context.history.of_weight(context.pair, Stage.GRADIENTS)
    return any(r.is_excused_as(Reason.ZERO_GRADIENT) and r.entry.step == step for r in gradients)


def unused_gradient(context: PairContext, allowance: Allowance) -> Excuse | None:
    """A gradient of a model that neither side updates in this step, such as a GAN's other half."""
    history, entry = context.history, context.entry
    if entry.role is not Role.GRADIENT:
        return None
    runs = (run for trace in history.alignment.traces for run in trace.optimizer_runs)
    if any(run.step == entry.step and run.settings.get("lr") == 0 for run in runs):
        return None  # It may well be that optimizer's, and go into its state.
    moved = _moved_models(history, entry.step)
    models = {(side, own.root) for side, own in enumerate(context.pair.entries)}
    is_unused = moved and moved.isdisjoint(models)
    return Excuse.of_whole(Reason.UNUSED_GRADIENT, entry) if is_unused else None


@remembered
def _moved_models(history: History, step: int) -> set[tuple[int, str]]:
    """Each side's models whose parameters a step changes."""
    moved = set()
    for side, trace in enumerate(history.alignment.traces):
        weights = [e for e in trace if e.step == step and e.role is Role.PARAMETER]
        before = {entry.checksum for entry in weights if entry.stage is Stage.PARAMETERS}
        moved |= {(side, e.root) for e in weights if e.checksum not in before}
    return moved
