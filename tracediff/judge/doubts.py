"""Says when rounding may explain a failure in half precision, so that only an experiment can tell.

An allowance covers ordinary code. It cannot foresee a choice that tips, or code that magnifies
error far more than its shapes and sizes suggest.
"""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from tracediff.judge import tuning
from tracediff.judge.context import PairContext, ValueKind
from tracediff.judge.model import Doubt, Quantity, Ruling
from tracediff.judge.noise.allowance import scale_error
from tracediff.judge.noise.precision import is_low
from tracediff.judge.noise.training import crossed_kinks
from tracediff.trace.operation_names import CALL, COPIES, GIVEN
from tracediff.trace.operations import LARGEST_WHOLE, Operation
from tracediff.trace.stages import Stage

_BY_ALLOWANCE = (
    Quantity.ERROR,
    Quantity.WORST_ROW,
    Quantity.SCALE,
    Quantity.DRIFT,
    Quantity.UNEQUAL_ELEMENTS,
)
_STEPWISE = {"round", "floor", "ceil", "trunc", "sign", "floordiv", "floor_divide"}
_OF_FORWARD_CODE = (ValueKind.FORWARD, ValueKind.RESULT, ValueKind.LOSS)
_COMPUTED = (*_OF_FORWARD_CODE, ValueKind.GRADIENT, ValueKind.BRIEF)


def doubt_about(ruling: Ruling, context: PairContext) -> Doubt | None:
    """Why a pair that is beyond its allowance may still be right, if it may."""
    failed = [check for check in ruling.checks if not check.holds]
    if not (is_low(context.eps) and context.kind in _COMPUTED) or ruling.tolerance.is_explicit:
        return None
    if any(check.quantity not in _BY_ALLOWANCE for check in failed) or _is_data(context):
        return None
    share = max(check.share for check in failed)
    if context.is_replayed and share <= tuning.NEAR_MISS_GAIN:
        return Doubt.NEAR_MISS
    if _is_biased(context):
        return None
    if _may_have_tipped(context):
        return Doubt.TIPPED_CHOICE
    if context.noise is not None:
        return None
    if share <= tuning.NEAR_MISS_GAIN:
        return Doubt.NEAR_MISS
    is_same_code = share <= tuning.SAME_CODE_GAIN and _has_same_code(context)
    return Doubt.MAGNIFIED if is_same_code else None


def _is_data(context: PairContext) -> bool:
    return context.entry.stage is Stage.INPUTS and not context.upstream.carried.noise.typical


def _is_biased(context: PairContext) -> bool:
    """Whether the error is mostly one of scale, as rounding's is not."""
    measured = context.measured
    is_large = measured.elements >= tuning.LEAST_FOR_PATTERN
    return is_large and scale_error(measured) > tuning.LEAST_BIAS_SHARE * measured.relative_error


def _may_have_tipped(context: PairContext) -> bool:
    if context.kind is ValueKind.GRADIENT:
        return crossed_kinks(context.history, context.entry.step) > 0
    if context.kind not in _OF_FORWARD_CODE:
        return False
    ref, cand = (_choices(context, side) for side in (0, 1))
    return any(not any(_are_equal(own, other) for other in cand) for own in ref)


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
    ref, cand = (_spelling(context.own_code(side)) for side in (0, 1))
    return bool(ref) and ref == cand and all(name != CALL for name, _ in ref)


def _spelling(operations: Sequence[Operation]) -> Counter[tuple[str, Hashable]]:
    working = (x for x in operations if x.name not in COPIES and x.name != GIVEN)
    return Counter((x.name, tuple(x.numbers.values())) for x in working)
