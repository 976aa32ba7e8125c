"""Estimates the error of a training step: its loss, gradients, optimizer state and weights.

Each stage is allowed a multiple of the error that was seen in the stage before it.
"""

import math
from dataclasses import dataclass
from statistics import median

import numpy as np

from tracediff.align.model import Pair
from tracediff.judge import tuning
from tracediff.judge.context import PairContext, have_same_shape
from tracediff.judge.history import History, remembered, weight_identity
from tracediff.judge.model import Ruling
from tracediff.judge.noise import drift
from tracediff.judge.noise.allowance import Allowance, TermName, scale_error, term
from tracediff.judge.noise.forward import of_named_tensor
from tracediff.judge.noise.precision import FLOAT32_EPS, is_low, is_upcast, stored_eps, underflow
from tracediff.judge.noise.rounding import after_one_call, after_whole_model, error_of_sum
from tracediff.measure.floats import LARGEST_READ
from tracediff.measure.measurement import Measurement
from tracediff.measure.values import change_between, known_values
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Role
from tracediff.trace.stages import FORWARD, Stage


def of_loss(context: PairContext) -> Allowance:
    """For a loss: what the logits' error does to a cross-entropy or, in a brief step, the drift."""
    history, step = context.history, context.entry.step
    logits = list(history.agreeing_floats(step, Stage.LOGITS))
    # A loss is often logged as a Python number, whose type says nothing.
    eps = max(context.eps, FLOAT32_EPS, *(history.precisions.of_values(r.pair) for r in logits))
    if logits and not any(history.is_brief(ruling.pair) for ruling in logits):
        return _from_logits(logits, context.measured, eps)
    eps = max(eps, _eps_of_uncompared_logits(history))
    forward = (r for r in history.agreeing_floats(step, *FORWARD) if not history.is_brief(r.pair))
    given = max((ruling.measurement.typical_row for ruling in forward), default=0.0)
    allowed = after_one_call(term(TermName.FORWARD_ERROR, given), eps)
    allowed = allowed.at_least(after_whole_model(eps))
    allowed = allowed.at_least(term(TermName.DRIFT, drift.allowed_in_loss(history, step)))
    return allowed.times(TermName.FALLEN_LOSS, drift.fall_of(history, context.pair))


def _from_logits(logits: list[Ruling], measured: Measurement, eps: float) -> Allowance:
    given = term(TermName.LOGITS_ERROR, max(ruling.measurement.typical_row for ruling in logits))
    if is_low(eps):
        allowed = given.at_least(term(TermName.ROUNDING, eps))
        allowed = allowed.times(TermName.LOSS, tuning.HALF_LOSS_GAIN)
    else:
        allowed = after_one_call(given, eps)
    if not measured.size:
        return allowed
    # Cross-entropy moves by at most twice what its logits do, and sums over a whole row of them.
    moved = 2 * max(ruling.measurement.error_size for ruling in logits)
    summed = tuning.SOFTMAX_SUM_ROUNDING * FLOAT32_EPS * _longest_row(logits)
    allowed = allowed.plus(TermName.CROSS_ENTROPY, moved / measured.size)
    return allowed.plus(TermName.LONG_SUM, summed / measured.size)


def _longest_row(logits: list[Ruling]) -> int:
    return max((ruling.entry.shape[-1] for ruling in logits if ruling.entry.shape), default=1)


@remembered
def _eps_of_uncompared_logits(history: History) -> float:
    """The coarsest eps of the recorded logits, or 0 if any logits were compared.

    A float32 loss may have been computed from half-precision logits.
    """
    if any(pair.reference.entry.stage is Stage.LOGITS for pair in history.measured):
        return 0.0
    logits = (e for trace in history.alignment.traces for e in trace if e.stage is Stage.LOGITS)
    return max((dtype_named(entry.dtype).eps for entry in logits), default=0.0)


def of_gradient(context: PairContext) -> Allowance:
    """For a gradient: about twice the root of the forward error, and more where ReLUs flip."""
    history, pair, step = context.history, context.pair, context.entry.step
    allowed = _of_backward_pass(history, pair)
    # Counting the flips reads tensors again, so it is left until it can matter.
    if context.measured.relative_error > allowed.limit.typical / 2:
        crossed = tuning.CROSSED_KINKS * math.sqrt(crossed_kinks(history, step))
        allowed = allowed.plus(TermName.CROSSED_KINKS, crossed)
    allowed = allowed.at_most(term(TermName.CEILING, tuning.MOST_JUDGED_ERROR))
    allowed = allowed.times(TermName.SCALE_SHARE, tuning.GRADIENT_SCALE_GAIN)
    return allowed.at_least(term(TermName.LONG_SUM, _step_errors(history, step).summation))


def least_of_gradient(context: PairContext) -> Allowance:
    """The floor under measured noise. In float32 one flipped ReLU is too rare to be measured."""
    if not is_low(context.source_eps):
        return of_gradient(context)
    given = term(TermName.FORWARD_ERROR, forward_error(context.history, context.pair))
    return given.times(TermName.BACKWARD, tuning.LEAST_CALL_GAIN)


def forward_error(history: History, pair: Pair) -> float:
    """The largest error of the forward pass in a pair's step, and at least half a rounding."""
    seen = _step_errors(history, pair.reference.entry.step).forward
    return max(seen, history.precisions.of(pair) / 2)


def _of_backward_pass(history: History, pair: Pair) -> Allowance:
    """A gradient's base allowance: `KINKS` times the square root of the forward error.

    A forward error e flips a share e of the ReLUs, which moves a gradient by about sqrt(e). The
    floors are the error of the softmax's sum, and the backward pass's own rounding.
    """
    step, error = pair.reference.entry.step, forward_error(history, pair)
    allowed = term(TermName.KINKS, tuning.KINKS * math.sqrt(error))
    allowed = allowed.at_least(term(TermName.LONG_SUM, _step_errors(history, step).summation))
    if _has_identical_gradients(history, step - 1):
        return allowed
    # Two forward passes in half precision may have the same bits, and their backward ones not.
    rounding = tuning.BACKWARD_ROUNDING * history.precisions.coarsest_call
    return allowed.at_least(term(TermName.ROUNDING, rounding))


@remembered
def _has_identical_gradients(history: History, step: int) -> bool:
    """Whether a step showed that the two backward passes round alike."""
    measured = [ruling.measurement for ruling in history.of_stage(step, Stage.GRADIENTS)]
    return any(m.size for m in measured) and not any(m.error_size for m in measured)


@dataclass(frozen=True)
class _StepErrors:
    """What one step's forward pass showed."""

    forward: float
    """The largest error of any of its tensors."""
    summation: float
    """The error that the sum in the loss's softmax may hand to every gradient."""


@remembered
def _step_errors(history: History, step: int) -> _StepErrors:
    forward = list(history.agreeing_floats(step, *FORWARD))
    errors = [ruling.measurement.typical_row for ruling in forward]
    if not any(ruling.entry.role is Role.OUTPUT for ruling in forward):
        errors += _errors_of_unseen_forward(history, step)
    row = _longest_row([r for r in forward if r.entry.stage is Stage.LOGITS]) * FLOAT32_EPS
    # The softmax's sum is seldom as bad as it could be, and the loss shows when it is.
    losses = (r.measurement.error_size for r in history.agreeing_floats(step, Stage.LOSS))
    shown = tuning.LOSS_TO_GRADIENT * max(losses, default=0.0)
    return _StepErrors(
        max(errors, default=0.0), min(max(row, shown), tuning.MOST_SOFTMAX_ROUNDINGS * row)
    )


def _errors_of_unseen_forward(history: History, step: int) -> list[float]:
    weights = list(history.agreeing_floats(step, Stage.PARAMETERS))
    eps = max((stored_eps(ruling.pair) for ruling in weights), default=FLOAT32_EPS)
    drifts = (r.measurement.relative_error for r in weights if len(r.entry.shape) > 1)
    return [tuning.UNSEEN_FORWARD_SHARE * after_whole_model(eps).limit.typical, *drifts]


@remembered
def crossed_kinks(history: History, step: int) -> float:
    """The largest share of a tensor's live elements that are zero on one side only."""
    return max(map(_crossed_share, history.agreeing_floats(step, Stage.ACTIVATIONS)), default=0.0)


def _crossed_share(ruling: Ruling) -> float:
    pair = ruling.pair
    if not (ruling.measurement.error_size and pair.reference.size <= LARGEST_READ):
        return 0.0
    ref, cand = (values != 0 for values in known_values(*pair.views))
    is_rectified = 0 < np.count_nonzero(ref) < tuning.MOST_RECTIFIED_SHARE * ref.size
    return np.count_nonzero(ref != cand) / np.count_nonzero(ref) if is_rectified else 0.0


def of_named_gradient(context: PairContext) -> Allowance:
    """For a gradient or state with only a name: a multiple of what its forward pass may have."""
    allowed = of_named_tensor(context).times(TermName.BACKWARD, tuning.NAMED_BACKWARD_GAIN)
    return allowed.at_most(term(TermName.CEILING, tuning.MOST_NAMED_GRADIENT_ERROR))


def of_state(context: PairContext) -> Allowance:
    """For an optimizer's state: a multiple of the error of the gradients that went into it."""
    pair, size = context.pair, context.measured.size
    rounded = tuning.STATE_ROUNDING * (context.entry.step + 1) * stored_eps(pair)
    least = term(TermName.SETTINGS_ROUNDING, tuning.LEAST_STATE_ERROR)
    least = least.at_least(term(TermName.ROUNDING, min(rounded, tuning.MOST_JUDGED_ERROR)))
    given = term(TermName.GRADIENT_ERROR, gradient_error(context.history, pair))
    allowed = given.times(TermName.OPTIMIZER, tuning.STATE_GAIN).at_least(least)
    allowed = allowed.plus(TermName.UNDERFLOW, size and underflow(pair) / size)
    return allowed.times(TermName.SCALE_SHARE, tuning.STATE_SCALE_GAIN).at_least(least)


def gradient_error(history: History, pair: Pair) -> float:
    """The worst that a weight's gradient has been in the steps so far, clipping included."""
    step, rulings = pair.reference.entry.step, history.of_weight(pair, Stage.GRADIENTS)
    errors = [r.measurement.relative_error for r in rulings if r.is_rounding]
    if not _has_every_gradient(history, pair):
        errors.append(_of_backward_pass(history, pair).limit.typical / 2)
    return max([_clipping_error_so_far(history, step), *errors])


def _has_every_gradient(history: History, pair: Pair) -> bool:
    """Whether a weight's gradient was compared in all the steps up to a pair's."""
    steps = {ruling.entry.step for ruling in history.of_weight(pair, Stage.GRADIENTS)}
    return len(steps) > pair.reference.entry.step


@remembered
def _clipping_error_so_far(history: History, step: int) -> float:
    """The largest `_clipping_error` over the consecutive steps with gradients up to this one."""
    first = step
    while history.of_stage(first - 1, Stage.GRADIENTS):
        first -= 1
    return max(_clipping_error(history, earlier) for earlier in range(first, step + 1))


@remembered
def _clipping_error(history: History, step: int) -> float:
    """The error of the gradients' overall norm, which clipping hands to every one of them."""
    gradients = history.of_stage(step, Stage.GRADIENTS)
    measured = [ruling.measurement for ruling in gradients if ruling.is_rounding]
    ref = math.sqrt(sum(m.reference_size**2 * m.elements for m in measured))
    cand = math.sqrt(sum(m.candidate_size**2 * m.elements for m in measured))
    error = abs(ref - cand) / max(ref, cand) if ref != cand else 0.0
    # A CPU can lose percents in a large embedding's sum. So only a factor that all show is allowed.
    most = most_lost_in_norm(measured)
    shown = _common_factor(history, step) if most > tuning.LEAST_CLIPPING_ERROR else 0.0
    return max(error, shown if shown <= most else 0.0)


def most_lost_in_norm(gradients: list[Measurement]) -> float:
    """The share of their overall norm that summing their squares in float32 can lose."""
    squares = [m.size**2 * m.elements for m in gradients]
    shares = (error_of_sum(m.elements, has_one_sign=True) for m in gradients)
    lost = (min(x, tuning.MOST_LOST_IN_NORM) * own for x, own in zip(shares, squares, strict=True))
    return sum(squares) and sum(lost) / sum(squares)


def _common_factor(history: History, step: int) -> float:
    """The median relative difference in norm between the sides' optimizer states in a step.

    With no state, the updates are used. It estimates a factor that clipping put on every gradient.
    """
    large = [
        pair
        for pair, m in history.measured.items()
        if pair.reference.entry.step == step
        if m.elements >= tuning.LEAST_ELEMENTS_FOR_SCALE and m.size
    ]
    states = [pair for pair in large if pair.reference.entry.role is Role.STATE]
    errors = [scale_error(history.measured[pair]) for pair in states] or _update_factors(large)
    return median(errors or [0.0])


def _update_factors(pairs: list[Pair]) -> list[float]:
    weights = [pair for pair in pairs if pair.reference.entry.role is Role.PARAMETER]
    before = {weight_identity(p): p for p in weights if p.reference.entry.stage is Stage.PARAMETERS}
    moves = [
        (old.views, new.views)
        for new in sorted(weights, key=lambda pair: pair.reference.size)
        if (old := before.get(weight_identity(new)))
        and old.reference.shape == new.reference.shape
        and old.reference.entry.checksum != new.reference.entry.checksum
    ]
    changes = (change_between(*move) for move in moves[: tuning.MOST_UPDATES_READ])
    sizes = ((change.reference_size, change.candidate_size) for change in changes)
    return [abs(math.log(ref / cand)) for ref, cand in sizes if ref and cand]


def of_loaded_weight(context: PairContext) -> Allowance:
    """For a weight before training: one rounding, since it was only copied."""
    eps = stored_eps(context.pair)
    if is_upcast(context.history.alignment.candidate):
        eps = max(eps, context.eps)  # It may have been rounded before it was widened.
    if is_low(eps):
        return term(TermName.ROUNDING, eps)
    if context.entry.role is Role.BUFFER:
        return after_whole_model(eps)  # A table that each side works out for itself.
    return term(TermName.ROUNDING, max(tuning.LOADING_GAIN * eps, FLOAT32_EPS))


def of_update(context: PairContext) -> Allowance:
    """For one step of a weight: the share of its own step that any element may be off by."""
    history = context.history
    given = term(TermName.GRADIENT_ERROR, gradient_error(history, context.earlier.pair))
    allowed = given.times(TermName.OPTIMIZER, tuning.UPDATE_GAIN)
    allowed = allowed.at_least(term(TermName.SETTINGS_ROUNDING, tuning.LEAST_UPDATE_ERROR))
    rates = history.learning_rates(context.pair, context.update_step)
    apart = abs(rates[0] - rates[1]) / max(rates) if rates and max(rates) else 0.0
    return allowed.plus(TermName.SCHEDULE, 2 * apart if apart < tuning.SCHEDULE_ROUNDING else 0.0)


def of_statistic(context: PairContext) -> Allowance:
    """For a running statistic: its earlier error, and the forward pass's in its module's units."""
    history, pair, before = context.history, context.pair, context.earlier
    eps, size = stored_eps(pair), context.measured.size or 1.0
    runs = min(len(history.reference.roots(context.entry.step)), tuning.MOST_RUNS_REMEMBERED)
    allowed = term(TermName.ROUNDING, max(runs, 1) * eps * context.measured.size / size)
    allowed = allowed.plus(TermName.EARLIER_VALUE, before.measurement.error_size / size)
    if context.entry.checksum == before.entry.checksum:
        return allowed
    given = term(TermName.FORWARD_ERROR, forward_error(history, before.pair))
    share = tuning.HALF_STATISTIC_SHARE if is_low(eps) else tuning.FLOAT32_STATISTIC_SHARE
    moved = share * after_one_call(given, eps).limit.typical * history.module_size(pair)
    return allowed.plus(TermName.STATISTIC, moved / size)


def of_sampled_update(context: PairContext) -> Allowance:
    """For a brief step's updates: a multiple of their error so far, and the weights' rounding."""
    drifted = drift.allowed_in_updates(context.history, context.entry.step)
    resolution = max(entry.resolution for entry in context.pair.entries)
    rounded = tuning.UPDATE_ROUNDING * resolution / (context.measured.size or 1.0)
    allowed = term(TermName.DRIFT, drifted).plus(TermName.ROUNDING, rounded)
    return allowed.times(TermName.ROWS, tuning.DRIFT_IN_ROWS_GAIN)


def of_drifted_weight(context: PairContext) -> Allowance:
    """For a weight after unrecorded updates: a share of how far it has moved since it was seen."""
    history, pair, size = context.history, context.pair, context.measured.size or 1.0
    seen = drift.seen_in_outputs(history, context.entry.step)
    share = tuning.UNRECORDED_DRIFT + tuning.WEIGHT_DRIFT_PER_OUTPUT * seen
    allowed = term(TermName.CEILING, share * history.module_size(pair) / size)
    earlier = history.of_weight(pair, Stage.PARAMETERS)
    if start := next((r for r in earlier if have_same_shape(r.pair, pair)), None):
        moved = change_between(start.pair.views, pair.views).reference_size / size
        share = drift.allowed_in_updates(history, context.entry.step)
        share = max(share, tuning.MOST_DRIFT_OF_ONE_KINK if history.has_error else 0.0)
        rounded = tuning.LOADING_GAIN * stored_eps(pair) * math.sqrt(context.entry.step + 1)
        by_steps = term(TermName.DRIFT, share * moved).plus(TermName.ROUNDING, rounded)
        by_steps = by_steps.plus(TermName.EARLIER_VALUE, start.measurement.error_size / size)
        allowed = allowed.at_most(by_steps)
    gradients = history.of_weight(pair, Stage.GRADIENTS) if len(pair.reference.shape) < 2 else None
    return allowed.plus(TermName.NOISY_STEPS, drift.walk_by_noise(history, gradients) / size)
