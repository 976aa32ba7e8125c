"""Estimates the error of what a forward pass computes, from the error that its code was given."""

import math

import numpy as np

from tracediff.align.model import Pair, weight_key
from tracediff.align.sampling import UNRELATED
from tracediff.align.side import module_key
from tracediff.judge import tuning
from tracediff.judge.checks import is_discrete, row_checks
from tracediff.judge.context import GIVEN, PairContext, ValueKind
from tracediff.judge.dataflow import Carried
from tracediff.judge.excuses.experts import has_router, weighs_choices
from tracediff.judge.history import WITHIN_EXPERTS, History, remembered
from tracediff.judge.model import Problem, Ruling, Status
from tracediff.judge.noise import conditioning, drift
from tracediff.judge.noise.allowance import Allowance, Noise, TermName, term
from tracediff.judge.noise.precision import BFLOAT16_EPS, FLOAT32_EPS, is_low, stored_eps
from tracediff.judge.noise.rounding import (
    EXACT,
    after_one_call,
    after_one_kernel,
    after_whole_model,
    least_noise,
)
from tracediff.judge.quantized.formats import cost_of_quantizing, is_quantized
from tracediff.measure.values import some_values
from tracediff.trace.model import Entry, Role
from tracediff.trace.operation_names import MOVES
from tracediff.trace.stages import Stage

_TRAINING = (Stage.LOSS, Stage.GRADIENTS, Stage.OPTIMIZER, Stage.UPDATES)


def of_call_tensor(context: PairContext) -> Allowance:
    """For an input or output of a call: a gain on the largest error that its code was given."""
    if is_copied_input(context):
        return _of_input(context)
    allowed = _of_ordinary_code(context)
    # Estimating the conditioning reads tensors again, so it is left until it can matter.
    share = max(check.share for check in row_checks(allowed, context.pair, context.measured))
    if share > tuning.LEAST_SHARE_FOR_CONDITIONING and not context.difference:
        allowed = _of_ill_conditioned_code(allowed, context)
    upstream = context.upstream
    if not upstream.unseen:
        return allowed
    is_kernel = upstream.frame.call is not None and upstream.frame.call.is_kernel
    unseen = (after_one_kernel if is_kernel else after_whole_model)(context.eps)
    return allowed.at_least(unseen.times(TermName.UNSEEN_CALLS, upstream.unseen))


def least_of_call_tensor(context: PairContext) -> Allowance:
    """The floor under measured noise: the error that its code was given, and a little more."""
    upstream, eps = context.upstream, context.eps
    if not is_low(eps):
        return of_call_tensor(context)
    given = _own_sources(context).at_least(term(TermName.INPUT_ERROR, upstream.carried.noise))
    own = term(TermName.ROUNDING, least_noise(eps)).times(
        TermName.ONE_CALL, tuning.OTHER_KERNEL_GAIN
    )
    allowed = given.times(TermName.ONE_CALL, tuning.LEAST_CALL_GAIN).at_least(own)
    if upstream.frame.call is not None and upstream.frame.call.is_kernel:
        return allowed.at_least(after_one_kernel(eps))
    return allowed


def is_copied_input(context: PairContext) -> bool:
    """Whether a tensor is a model's input that no earlier error can have reached."""
    return context.entry.stage is Stage.INPUTS and not context.upstream.carried.noise.typical


def _of_input(context: PairContext) -> Allowance:
    """One rounding of the data, or one call's if a side worked it out in its own type."""
    copied = _as_copied(context.pair)
    if context.measured.worst_row <= copied.limit.typical or not _is_computed(context):
        return copied
    return copied.at_least(after_one_call(EXACT, stored_eps(context.pair)))


def _as_copied(pair: Pair) -> Allowance:
    """The allowance of a model's input: float32 preprocessing error, or one rounding if larger.

    An input such as a spectrogram takes many float32 operations before it is cast.
    """
    prepared = term(TermName.PREPROCESSING, after_whole_model(FLOAT32_EPS).limit)
    return prepared.at_least(term(TermName.ROUNDING, stored_eps(pair)))


def _is_computed(context: PairContext) -> bool:
    """Whether a side made an input in its own, perhaps narrow, type."""
    for side, entry in zip(context.history.sides, context.pair.entries, strict=True):
        made = side.graph.maker(entry)
        recipe = side.graph.behind(made, ()) if made else []
        if any(x.operands and x.name not in MOVES and x.dtype == entry.dtype for x in recipe):
            return True
    return False


def _of_ordinary_code(context: PairContext) -> Allowance:
    """The allowance of a well-conditioned call: a gain on the error of its inputs and weights."""
    carried, eps, own = context.upstream.carried, context.eps, _own_sources(context)
    given = own.at_least(term(TermName.INPUT_ERROR, carried.noise))
    if carried.is_quantized:
        allowed = _after_quantized_call(given, eps)
    else:
        accounted = term(TermName.ACCOUNTED_ERROR, _accounted(context, own))
        allowed = after_one_call(given.at_most(accounted), eps)
        allowed = allowed.at_least(given.times(TermName.CARRIED_ON, tuning.CARRIED_ON))
        if eps == BFLOAT16_EPS and _has_even_error(context):
            allowed = allowed.times(TermName.BFLOAT16_SCALE, tuning.BFLOAT16_SCALE_GAIN)
    allowed = allowed.at_most(given.plus(TermName.CEILING, tuning.MOST_ADDED_BY_CALL))
    if channel := _channel_error(context):
        one_row = term(TermName.CHANNEL_ERROR, Noise(worst=channel))
        allowed = allowed.at_least(one_row.times(TermName.CARRIED_ON, tuning.CARRIED_ON))
    return allowed


def _own_sources(context: PairContext) -> Allowance:
    """The error that enters at this call: that of its weights, and of quantising its values."""
    upstream, measured = context.upstream, context.measured
    own = term(TermName.WEIGHT_ERROR, upstream.weight_noise)
    if bias := _bias_error(context):
        own = own.at_least(term(TermName.BIAS_ERROR, bias))
    if upstream.frame.call and (settings := context.history.quantizing.get(upstream.frame.call)):
        cost = cost_of_quantizing(settings, upstream.frame.rulings)
        own = own.at_least(term(TermName.QUANTIZED_ACTIVATIONS, cost))
    if upstream.carried.is_quantized and own.limit.typical and context.entry.role is Role.OUTPUT:
        in_small_rows = conditioning.gain_in_small_rows(measured) * own.limit.typical
        own = own.at_least(term(TermName.SMALL_ROWS, in_small_rows))
    return own


def _accounted(context: PairContext, own: Allowance) -> Noise:
    """The largest input error that known causes explain. Only this much gets a call's full gain.

    It covers upstream causes, the call's own weights, and a whole model's rounding. In half
    precision, rounding explains only one eps of error in the norm, since it has almost no bias.
    """
    rounding = after_whole_model(context.eps).limit
    if is_low(context.eps):
        rounding = rounding.replace(scale=context.eps)
    return context.upstream.carried.accounted | rounding | own.limit


def _after_quantized_call(given: Allowance, eps: float) -> Allowance:
    """The allowance of a call whose input error comes from quantisation.

    That error is large and evenly spread, so it has a smaller gain than rounding's.
    """
    if given.limit.typical < tuning.LEAST_QUANTIZED_ERROR:
        return after_one_call(given, eps)
    even = given.at_least(term(TermName.INPUT_ERROR, given.limit.typical))
    grown = even.times(TermName.ONE_CALL, tuning.QUANTIZED_CALL_GAIN)
    return grown.at_least(after_one_call(EXACT, eps))


def _of_ill_conditioned_code(ordinary: Allowance, context: PairContext) -> Allowance:
    """Widens an allowance for code that is estimated to magnify error, or to make a long sum."""
    pair, measured = context.pair, context.measured
    allowed = ordinary.times(TermName.CONDITIONING, conditioning.gain(context))
    if measured.elements >= tuning.LEAST_FOR_PATTERN:
        most = tuning.MOST_MAGNIFIED
        # One token of many may be their worst row, and the others still judge this code.
        is_one_row = measured.row_count == 1 and pair.reference.size < context.entry.size
        ceiling = term(TermName.CEILING, most.worst if is_one_row else most)
        allowed = allowed.at_most(ceiling).at_least(ordinary)
    if context.eps == FLOAT32_EPS:
        summed = tuning.LONG_SUM_GAIN * conditioning.summation_error(context)
        allowed = allowed.at_least(term(TermName.LONG_SUM, summed))
    return allowed


def _has_even_error(context: PairContext) -> bool:
    """Whether no one element is known to hold most of the error. If one does, that is no bias."""
    measured = context.measured
    norm = measured.error_size * math.sqrt(measured.elements)
    return not context.pair.is_sampled and measured.max_abs <= tuning.MOST_IN_ONE_ELEMENT * norm


def _bias_error(context: PairContext) -> float:
    """The error of the call's bias, which goes into its output however small that is."""
    passed = (weight for weight in context.upstream.weights if weight.status is Status.PASS)
    errors = (w.measurement.error_size for w in passed if w.entry.name.endswith("bias"))
    size = context.measured.size
    return min(max(errors, default=0.0) / size, 1.0) if size else 0.0


def _channel_error(context: PairContext) -> float:
    """The worst error of a trained gain, where each row is one channel with one gain."""
    weights = context.upstream.weights
    trained = (w for w in weights if w.entry.step and w.entry.role is Role.PARAMETER)
    gains = [weight.measurement for weight in trained if weight.status is Status.PASS]
    if not gains or any(w.entry.size != max(w.entry.shape, default=1) for w in weights):
        return 0.0
    size = max(gain.size for gain in gains)
    return size and max(gain.max_abs for gain in gains) / size


def carried_on(ruling: Ruling, context: PairContext) -> Carried:
    """The error that a judged tensor of the forward pass hands on to what is computed from it.

    Only noise may widen later allowances. A fault, a choice, or a difference that ends here hands
    on what it was given.
    """
    given = context.upstream.carried
    if ruling.excuse:
        given = given.replace(is_excused=True)
    is_choice = is_discrete(ruling.pair) or weighs_choices(context)
    ends_here = ruling.is_excused_as(*WITHIN_EXPERTS) or (
        ruling.excuse and ruling.entry.stage is Stage.LOSS
    )
    seen = Noise.seen_in(ruling.measurement)
    if context.kind is ValueKind.FORWARD:
        given = given.replace(accounted=_accounted_with(ruling, context))
    if is_choice or ends_here or not ruling.status.agrees:
        return given
    # Nothing upstream has left a trace in an exact tensor, or in data that was only rounded.
    rounding = stored_eps(ruling.pair) if ruling.entry.stage is Stage.INPUTS else 0.0
    is_fresh = seen.worst <= rounding and not ruling.excuse
    return Carried(seen) if is_fresh else given.replace(noise=seen)


def _accounted_with(ruling: Ruling, context: PairContext) -> Noise:
    """The error that is accounted for after a tensor.

    Its own error counts if a cause was named for it: an excuse, or a term beyond ordinary code's.
    """
    accounted, seen = _accounted(context, _own_sources(context)), Noise.seen_in(ruling.measurement)
    if seen <= accounted or not ruling.status.agrees:
        return accounted
    if ruling.excuse:
        return accounted | seen
    ordinary = row_checks(_of_ordinary_code(context), context.pair, context.measured)
    if is_copied_input(context) or all(check.holds for check in ordinary):
        return accounted
    return accounted | (seen & of_call_tensor(context).limit)


def too_noisy(ruling: Ruling, context: PairContext) -> Problem | None:
    """Why a tensor that passed could hide any fault, if it could."""
    measured = context.measured
    if context.noise is None and _is_beyond_ceiling(ruling, context):
        return Problem.ONLY_ESTIMATED
    is_output = context.entry.stage is Stage.LOGITS
    if not is_output or measured.elements < tuning.LEAST_FOR_PATTERN:
        return None
    if context.upstream.carried.is_quantized:
        return Problem.QUANTIZATION_NOISE if measured.typical_row > UNRELATED else None
    if context.noise is not None:
        return Problem.ERROR_HAS_GROWN if measured.typical_row > UNRELATED else None
    accounted = _accounted_with(ruling, context).typical
    most = max(min(tuning.MOST_GROWTH * accounted, tuning.MOST_JUDGED_ERROR), 2 * accounted)
    return Problem.ERROR_HAS_GROWN if measured.typical_row > most else None


def ceiling_of_estimates(eps: float) -> float:
    """The largest error that may pass on the strength of an estimated gain."""
    return max(tuning.LEAST_RESULT_CEILING, tuning.ESTIMATE_CEILING * eps)


def _is_beyond_ceiling(ruling: Ruling, context: PairContext) -> bool:
    """Whether an error is far above its type's rounding, and only an estimated gain allows it."""
    check, ceiling = ruling.checks[0], ceiling_of_estimates(context.source_eps)
    if check.observed <= ceiling or context.measured.elements < tuning.LEAST_FOR_PATTERN:
        return False
    gains = (term.value for term in check.terms if term.name is TermName.CONDITIONING)
    return not context.upstream.carried.is_quantized and check.share * max(gains, default=1) > 1


def of_brief_tensor(context: PairContext) -> Allowance:
    """For a model's input or output after updates: a multiple of the drift so far."""
    entry, history = context.entry, context.history
    side = history.reference
    run = side.trace.root_of(entry.call)
    is_data = entry.stage is Stage.INPUTS and run is side.roots(entry.step)[0]
    if is_data and not _takes_results(entry, history):
        return _as_copied(context.pair)
    drifted = drift.allowed_in_outputs(history, entry.step, is_evaluation=side.is_evaluation(run))
    return term(TermName.DRIFT, tuning.DRIFT_IN_ROWS_GAIN * drifted).at_least(
        after_whole_model(context.eps)
    )


def _takes_results(entry: Entry, history: History) -> bool:
    """Whether an input differed in the last step too, as a simulator's state does."""
    inputs = history.of_stage(entry.step - 1, Stage.INPUTS)
    earlier = (ruling for ruling in inputs if ruling.entry.name == entry.name)
    return any(r.measurement.typical_row and not is_low(stored_eps(r.pair)) for r in earlier)


def of_named_tensor(context: PairContext) -> Allowance:
    """For a tensor with only a name: what a whole model builds up, and the drift so far."""
    entry, history, eps = context.entry, context.history, context.eps
    if eps < FLOAT32_EPS and _holds_float32(context.pair):
        eps = FLOAT32_EPS
    trains = _has_training(history)
    if entry.stage in GIVEN and is_low(eps) and not trains:
        allowed = term(TermName.ROUNDING, stored_eps(context.pair))
    else:
        allowed = after_whole_model(eps)
    if history.alignment.calls:
        given = term(TermName.INPUT_ERROR, context.upstream.carried.noise)
        allowed = allowed.at_least(after_one_call(given, eps))
    if trains:
        drifted = tuning.DRIFT_IN_ROWS_GAIN * drift.allowed_in_loss(history, entry.step)
        allowed = allowed.at_least(term(TermName.DRIFT, drifted))
    return allowed


def _holds_float32(pair: Pair) -> bool:
    """Whether a side's values are all float32's, as Python's numbers are whatever their type."""
    if not (pair.is_measurable and pair.reference.size):
        return False
    first = np.arange(min(pair.reference.size, tuning.MOST_VALUES_FOR_TYPE))
    samples = (side.real for side in some_values(first, *pair.views))
    with np.errstate(over="ignore"):
        return any(np.array_equal(x, x.astype(np.float32), equal_nan=True) for x in samples)


@remembered
def _has_training(history: History) -> bool:
    """Whether the traces are of a training. A lone number, such as a step counter, is no sign."""

    def is_sign(entry: Entry) -> bool:
        is_lone = entry.role is Role.NAMED and entry.size == 1 and not entry.step
        return entry.stage in _TRAINING and not (is_lone or entry.optional)

    return any(is_sign(pair.reference.entry) for pair in history.measured)


def of_stressed_output(context: PairContext) -> Allowance:
    """For a module's output on a variant of its input: a whole model's error, and a gain."""
    if has_only_its_size(context):
        return term(TermName.CEILING, tuning.MOST_STRESSED_SIZE_ERROR)
    gains = {"small": tuning.SMALL_INPUT_GAIN}
    gains |= dict.fromkeys(("large", "shifted"), tuning.LARGE_INPUT_GAIN)
    gain = gains.get(context.entry.slot, 1)
    if is_low(context.eps):
        gain = min(gain, tuning.HALF_STRESS_GAIN)
    elif _sharpens_scores(context):
        gain *= tuning.SHARPER_SCORES_GAIN
    return after_whole_model(context.eps).times(TermName.STRESS, gain)


def has_only_its_size(context: PairContext) -> bool:
    """Whether rounding decides a stressed call's choices, so that only its norm can be the same."""
    history, calls = context.history, context.calls_within
    if not _lossy_calls(history).isdisjoint(calls):
        return True
    # Small inputs flatten a router's scores into ties.
    routes = (has_router(history, call) for call in calls)
    return is_low(context.eps) and (_sharpens_scores(context) or any(routes))


def _sharpens_scores(context: PairContext) -> bool:
    """Whether a stressed call may hold attention, whose scores a large input sharpens."""
    return len(context.calls_within) > 1 and context.entry.slot != "small"


@remembered
def _lossy_calls(history: History) -> set[int]:
    """The calls in which the sides quantise differently, at a cost that the input decides."""
    side = history.reference
    lossy = (p for p, found in history.measured.items() if is_quantized(p) and found.error_size)
    users = {side.user_of(weight_key(pair.reference.entry)) for pair in lossy}
    calls = side.trace.calls.values()
    return {call.id for call in calls if call in history.quantizing or module_key(call) in users}
