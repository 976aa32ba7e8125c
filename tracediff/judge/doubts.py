"""Says when rounding may explain a failure, so that only an experiment can tell.

An allowance covers ordinary code. It cannot foresee a choice that tips, or code that magnifies
error far more than its shapes and sizes suggest.
"""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import product

import numpy as np

from tracediff.align.sampling import sample_distance
from tracediff.judge import tuning
from tracediff.judge.checks import is_discrete
from tracediff.judge.context import PairContext, ValueKind
from tracediff.judge.kernels import may_have_crossed_a_kink
from tracediff.judge.model import Doubt, Excuse, Quantity, Reason, Ruling
from tracediff.judge.noise.allowance import Allowance, TermName, scale_error, term
from tracediff.judge.noise.precision import is_low
from tracediff.judge.noise.results import estimate
from tracediff.judge.noise.rounding import after_one_call, after_whole_model
from tracediff.judge.noise.training import crossed_kinks
from tracediff.trace.operation_names import CALL, COPIES, GIVEN
from tracediff.trace.operations import LARGEST_WHOLE, Operation
from tracediff.trace.stages import FORWARD, Stage

_BY_ALLOWANCE = (
    Quantity.ERROR,
    Quantity.WORST_ROW,
    Quantity.SCALE,
    Quantity.DRIFT,
    Quantity.SCORES,
    Quantity.UNEQUAL_ELEMENTS,
)
_STEPWISE = {"round", "floor", "ceil", "trunc", "sign", "floordiv", "floor_divide"}
_OF_FORWARD_CODE = (ValueKind.FORWARD, ValueKind.RESULT, ValueKind.LOSS)
_COMPUTED = (*_OF_FORWARD_CODE, ValueKind.GRADIENT, ValueKind.KERNEL_GRADIENT, ValueKind.BRIEF)


def doubt_about(ruling: Ruling, context: PairContext) -> Doubt | None:
    """Why a pair that is beyond its allowance may still be right, if it may."""
    failed = [check for check in ruling.checks if not check.holds]
    if not ruling.tolerance.is_explicit and (doubt := _at_any_precision(ruling, context)):
        return doubt
    is_rounded = is_low(context.source_eps) and context.kind in _COMPUTED
    if not is_rounded or ruling.tolerance.is_explicit:
        return None
    if any(check.quantity not in _BY_ALLOWANCE for check in failed) or _is_data(context):
        return None
    share = max(check.share for check in failed)
    if context.is_replayed and (is_discrete(ruling.pair) or _follows_a_choice(context)):
        return Doubt.TIPPED_CHOICE
    if context.is_replayed and share <= tuning.SAME_LOGIC_GAIN:
        return Doubt.NEAR_MISS
    is_measured = context.noise is not None and ruling.inner is None
    if not is_measured and _may_have_stalled(context):
        return Doubt.LONG_SUM
    if _is_biased(context):
        is_near = not is_measured and share <= tuning.SAME_LOGIC_GAIN
        return Doubt.MAGNIFIED if is_near and _has_same_code(context) else None
    if _may_have_tipped(context):
        return Doubt.TIPPED_CHOICE
    if is_measured or context.upstream.carried.is_quantized:
        return None
    if share <= tuning.NEAR_MISS_GAIN:
        return Doubt.NEAR_MISS
    is_same_code = share <= tuning.SAME_CODE_GAIN and _has_same_code(context)
    return Doubt.MAGNIFIED if is_same_code else None


def _at_any_precision(ruling: Ruling, context: PairContext) -> Doubt | None:
    """An error that an estimate allows beyond its ceiling, or that one crossed ReLU may cause."""
    error = ruling.checks[0].observed
    if context.kind is ValueKind.KERNEL_GRADIENT:
        is_open = context.entry.floor is None and may_have_crossed_a_kink(context)
        return Doubt.TIPPED_CHOICE if is_open and not _is_biased(context) else None
    if context.kind is ValueKind.GRADIENT:
        may_be_rounding = is_low(context.source_eps) or not _is_biased(context)
        is_open = context.noise is None and _is_mostly_rounding(ruling) and may_be_rounding
        return Doubt.ESTIMATE if is_open else None
    if context.kind is ValueKind.SAMPLED_UPDATE:
        most = tuning.MOST_DRIFT_OF_ONE_KINK if context.history.has_error else 0.0
        is_one_row = context.measured.worst_row > tuning.MOST_JUDGED_ERROR + most
        return Doubt.DRIFT if error <= most and not is_one_row else None
    if context.kind is not ValueKind.RESULT or is_discrete(ruling.pair) or context.noise:
        return None
    unseen = tuning.LEAST_RESULT_CEILING if context.recipe.is_unwatched else 0.0
    return Doubt.ESTIMATE if error <= max(estimate(context).limit.typical, unseen) else None


def tipped_as_measured(context: PairContext, allowance: Allowance) -> Excuse | None:
    """Integers that a choice decides, and that tipped as much in the reference's own runs."""
    is_within = context.measured.typical_row <= allowance.limit.typical
    if context.difference or context.noise is None or not (is_discrete(context.pair) and is_within):
        return None
    if not (context.upstream.carried.is_excused or _may_have_tipped(context)):
        return None
    return Excuse.of_whole(Reason.TIPPED_RESULT, context.entry)


def _follows_a_choice(context: PairContext) -> bool:
    """Whether an excused difference came before it, whose size is no measure of precision."""
    if context.kind is ValueKind.FORWARD:
        return context.upstream.carried.is_excused
    earlier = (r for r in context.history.rulings if r.entry.stage in FORWARD)
    return any(ruling.excuse for ruling in earlier)


def _is_mostly_rounding(ruling: Ruling) -> bool:
    """Whether a gradient's estimate has reached its ceiling, so that any error may be rounding."""
    return ruling.checks[0].allowed >= tuning.MOST_JUDGED_ERROR


def _is_data(context: PairContext) -> bool:
    return context.entry.stage is Stage.INPUTS and not context.upstream.carried.noise.typical


def _is_biased(context: PairContext) -> bool:
    """Whether the error is mostly one of scale, as rounding's is not."""
    measured = context.measured
    if measured.elements < tuning.LEAST_FOR_PATTERN:
        return False
    is_parallel = measured.cosine is None or abs(measured.cosine) > tuning.LEAST_BIAS_SHARE
    return is_parallel and scale_error(measured) > tuning.LEAST_BIAS_SHARE * measured.relative_error


def _may_have_stalled(context: PairContext) -> bool:
    """Whether it is the gradient of a bias or a gain, summed over more rows than half can count.

    Some kernels keep that sum in half precision, in the reference's own framework too.
    """
    if context.kind is not ValueKind.GRADIENT or len(context.entry.shape) != 1:
        return False
    forward = context.history.of_stage(context.entry.step, Stage.ACTIVATIONS)
    rows = max((ruling.measurement.row_count for ruling in forward), default=0)
    return rows * context.source_eps >= 1


def _may_have_tipped(context: PairContext) -> bool:
    if context.kind is ValueKind.GRADIENT:
        return crossed_kinks(context.history, context.entry.step) > 0
    if context.kind not in _OF_FORWARD_CODE:
        return False
    ref, cand = (_choices(context, side) for side in (0, 1))
    given = term(TermName.INPUT_ERROR, context.upstream.carried.noise)
    eps = context.source_eps
    rounding = after_one_call(given, eps).at_least(after_whole_model(eps))
    return any(
        _gap_of_scores(context, own, other) <= rounding.limit.typical
        for own in ref
        if not any(_are_equal(own, other) for other in cand)
        for other in cand
    )


def _gap_of_scores(context: PairContext, ref: Operation, cand: Operation) -> float:
    """How far apart the values are that two choices were made from. One side may negate them."""
    graphs = [side.graph for side in context.history.sides]
    gaps = [math.inf]
    for a, b in product(graphs[0].operands(ref), graphs[1].operands(cand)):
        x, y = a.finite_sample(), b.finite_sample()
        if a.is_float and x is not None and y is not None and x.size == y.size and x.any():
            gaps += [sample_distance(x.ravel(), sign * y.ravel()) for sign in (1, -1)]
    return min(gaps)


def _choices(context: PairContext, side: int) -> list[Operation]:
    """The operations of a pair's own code that make a step function of a compared float."""
    graph, compared = context.history.sides[side].graph, context.history.makers[side]
    noisy: set[Operation] = set()
    found = []
    for operation in context.own_code(side):
        if operation.id in compared and operation.id != context.pair.entries[side].made_by:
            noisy.update([operation] if operation.is_float else [])
        elif not noisy.isdisjoint(graph.operands(operation)):
            is_choice = operation.name in _STEPWISE or not operation.is_float
            found.append(operation) if is_choice else noisy.add(operation)
    return found


def _are_equal(a: Operation, b: Operation) -> bool:
    """Whether two choices are known to have come out the same."""
    if a.sample is None or b.sample is None or not a.size == b.size <= LARGEST_WHOLE:
        return False
    return np.array_equal(a.sample.ravel(), b.sample.ravel())


def _has_same_code(context: PairContext) -> bool:
    """Whether both sides ran the same operations with the same numbers, casts aside."""
    if context.kind is ValueKind.KERNEL_GRADIENT:  # Only the forward pass's are recorded.
        return False
    ref, cand = (_spelling(context.own_code(side)) for side in (0, 1))
    return bool(ref) and ref == cand and all(name != CALL for name, _ in ref)


def _spelling(operations: Sequence[Operation]) -> Counter[tuple[str, str]]:
    working = (x for x in operations if x.name not in COPIES and x.name != GIVEN)
    return Counter((x.name, repr([*x.numbers.values(), *_whole_numbers(x)])) for x in working)


def _whole_numbers(operation: Operation) -> list[int]:
    return [value for value in operation.scalars.values() if isinstance(value, int)]
