"""Looks inside a region whose end agrees, since half precision can round a real fault away.

Each port splits its work in its own way, so an inner value proves nothing unless every correct
port must have it. Two kinds are known: attention's scores, and what is only summed and scaled
by the same code on both sides.
"""

import math
from typing import NamedTuple

import numpy as np

from tracediff.judge import tuning
from tracediff.judge.context import PairContext
from tracediff.judge.excuses.rows import row_errors
from tracediff.judge.history import History
from tracediff.judge.model import Check, Quantity
from tracediff.judge.noise.allowance import TermName, term
from tracediff.judge.noise.precision import is_low
from tracediff.judge.noise.rounding import after_one_call
from tracediff.trace.dtypes import Array
from tracediff.trace.operation_names import COPIES
from tracediff.trace.operations import LARGEST_WHOLE, Graph, Operation

_HEADS_AXIS = {"scaled_dot_product_attention": 1, "dot_product_attention": 2}
_LINEAR = COPIES | {"add", "sub", "mul", "reshape", "transpose"}


class InnerDifference(NamedTuple):
    """A check that fails, and each side's operation whose value it is about."""

    check: Check
    operations: tuple[Operation, Operation]


def inner_difference(context: PairContext) -> InnerDifference | None:
    """A difference in the operations that made a pair, if the pair is in half precision."""
    pair, history = context.pair, context.history
    if None in (pair.reference.entry.made_by, pair.candidate.entry.made_by):
        return None
    if history.alignment.candidate.is_replay:
        return None  # Its operations' operands were replaced after they were sampled.
    if context.is_replayed or not (is_low(context.eps) and context.measured.error_size):
        return None
    if context.difference or context.upstream.carried.is_excused:
        return None  # The operands may then differ by any amount.
    if any(view.size != view.entry.size for view in pair.views):
        return None  # The two runs hold other rows or places beside these.
    graphs = [side.graph for side in history.sides]
    ref, cand = map(Graph.maker, graphs, pair.entries)
    if not (ref and cand):
        return None
    with np.errstate(all="ignore"):
        return _in_scores(context, ref, cand) or _in_term(graphs, ref, cand, context.eps)


def _in_scores(context: PairContext, ref: Operation, cand: Operation) -> InnerDifference | None:
    """Checks attention's scores. A softmax hides nearly all of a new model's small ones."""
    history, keep = context.history, context.pair.keep
    a, b = _only_softmax(history, 0, ref), _only_softmax(history, 1, cand)
    if not (a and b):
        return None
    x, y = _scores(a, history.sides[0].graph), _scores(b, history.sides[1].graph)
    if x is None or y is None or x.size != y.size or x.shape[-2:] != y.shape[-2:]:
        return None
    rows, others, gains = _centred(*(z.reshape(-1, z.shape[-1]) for z in (x, y)))
    if len(rows) < tuning.LEAST_FOR_PATTERN:
        return None
    given = term(TermName.INPUT_ERROR, max(context.eps, context.measured.typical_row))
    rounding = given.times(TermName.CONDITIONING, float(np.median(gains)))
    errors = row_errors(rows, others)
    real = 1.0 if keep is None else float(keep.mean())  # Padding may hold anything.
    # A port may keep its heads or keys in another order, which a sample cannot show.
    if x.size < a.size and a.name == "softmax":
        most = np.quantile(errors, (1 - tuning.SCORE_QUANTILE) * real)
        may_be_shuffled = most > tuning.MOST_INNER_ERROR
    else:
        sorted_error = np.quantile(_in_any_order(rows, others), real / 2)
        may_be_shuffled = sorted_error < tuning.SHUFFLED_SCORES * rounding.limit.typical
    allowance = after_one_call(rounding, context.eps)
    allowance = allowance.at_least(term(TermName.INNER_VALUE, tuning.LEAST_SCORE_ERROR))
    observed = float(np.quantile(errors, tuning.SCORE_QUANTILE * real))
    check = Check.within(allowance, Quantity.SCORES, observed)
    if may_be_shuffled or check.holds:
        check = _check_of_scale(context, rows, others)
    return None if check.holds else InnerDifference(check, (a, b))


def _check_of_scale(context: PairContext, ref: Array, cand: Array) -> Check:
    """The factor between two sides' scores. Rounding has almost none, so this is far sharper.

    Rows in another order have so much other error that they allow any likely factor.
    """
    factor = float(np.median(np.linalg.norm(cand, axis=-1) / np.linalg.norm(ref, axis=-1)))
    rest = float(np.median(row_errors(ref * factor, cand)))
    allowance = term(TermName.ROUNDING, tuning.SCORE_SCALE_ROUNDING * context.eps)
    allowance = allowance.plus(TermName.INPUT_ERROR, 2 * context.upstream.carried.noise.scale)
    allowance = allowance.plus(TermName.CHANCE_IN_SCALE, tuning.SCORE_SCALE_SHARE * rest)
    # A row of equal scores on one side has no factor, and the first check has spoken for it.
    return Check.within(allowance, Quantity.SCORES, abs(factor - 1) if math.isfinite(rest) else 0.0)


def _only_softmax(history: History, side: int, end: Operation) -> Operation | None:
    """The one softmax between a tensor and the compared ones before it, if there is just one."""
    stops = history.makers[side] - {end.id}
    inside = history.sides[side].graph.behind(end, stops, tuning.MOST_INNER_OPERATIONS)
    found = [x for x in inside if x.name in ("softmax", *_HEADS_AXIS) and x.id not in stops]
    return found[0] if len(found) == 1 else None


def _in_term(graphs: list[Graph], a: Operation, b: Operation, eps: float) -> InnerDifference | None:
    """Checks a term that the same code goes on to sum and scale, so nothing can make up for it."""
    for _ in range(tuning.MOST_INNER_OPERATIONS):
        ref, cand = graphs[0].operands(a), graphs[1].operands(b)
        if a.name != b.name or not ref or not len(ref) == len(cand) == len(a.operands):
            return None
        if a.scalars == b.scalars and a.name not in _LINEAR:
            return None
        gaps = list(map(Operation.gap_to, ref, cand))
        apart = [n for n, gap in enumerate(gaps) if gap > eps]
        if a.scalars != b.scalars:
            allowance = term(TermName.INNER_VALUE, tuning.LEAST_TERM_ERROR)
            check = Check.within(allowance, Quantity.INNER_TERM, a.gap_to(b))
            is_real = not (apart or check.holds) and check.observed < tuning.MOST_INNER_ERROR / 2
            check = check.replace(facts={"operation": a.name})
            return InnerDifference(check, (a, b)) if is_real else None
        if len(apart) > 1 or not 0 < max(gaps) < math.inf:
            return None
        a, b = (side[gaps.index(max(gaps))] for side in (ref, cand))
    return None


def _scores(operation: Operation, graph: Graph) -> Array | None:
    """What a softmax over the last axis is given, or what a fused attention gives its own."""
    operands = graph.operands(operation)
    if not operands or graph.is_cut(operation) or any(x.sample is None for x in operands):
        return None
    values = [np.asarray(x.sample).real.astype(np.float64) for x in operands]
    if operation.name == "softmax":
        axes = {x for x in operation.scalars.values() if type(x) is int}
        is_last = axes <= {-1, len(operation.shape) - 1} and len(operation.shape) > 2
        return values[0] if is_last else None
    is_whole = all(x.size <= LARGEST_WHOLE and len(x.shape[2:]) == 2 for x in operands[:2])
    if len(operands) <= 2 or not is_whole:
        return None
    _queries, _keys, _values, *masks = operands
    if any(mask.is_float and np.any(mask.finite_sample()) for mask in masks):
        return None  # It is a bias on the scores.
    queries, keys = (np.moveaxis(x, _HEADS_AXIS[operation.name], 1) for x in values[:2])
    if not queries.size or not keys.size or queries.shape[1] % keys.shape[1]:
        return None
    keys = keys.repeat(queries.shape[1] // keys.shape[1], 1)
    scale = operation.scalars.get("scale")
    factor = scale if isinstance(scale, int | float) else 1 / math.sqrt(queries.shape[-1])
    return queries @ keys.swapaxes(-1, -2) * factor


def _centred(ref: Array, cand: Array) -> tuple[Array, Array, Array]:
    """Both sides' rows less their means, which a softmax ignores; and each row's gain from that."""
    live = np.logical_and(
        *(x > x.max(1, keepdims=True) - tuning.MOST_BELOW_TOP_SCORE for x in (ref, cand))
    )
    counts = live.sum(1, keepdims=True)
    raw = [np.where(live, x, 0) for x in (ref, cand)]
    a, b = (np.where(live, x - x.sum(1, keepdims=True) / counts, 0) for x in raw)
    sizes = _sizes(a, b)
    rows = (counts[:, 0] >= tuning.LEAST_KEYS) & (sizes > 0)
    return a[rows], b[rows], (_sizes(*raw) / sizes)[rows]


def _sizes(a: Array, b: Array) -> Array:
    sizes: Array = np.maximum(np.linalg.norm(a, axis=-1), np.linalg.norm(b, axis=-1))
    return sizes


def _in_any_order(ref: Array, cand: Array) -> list[float]:
    """For some rows, the least error against any other row in any order."""
    a, b = np.sort(ref), np.sort(cand)
    return [
        float(np.nanmin(row_errors(a, row))) for row in b[:: len(b) // tuning.MOST_ROWS_TRIED + 1]
    ]
