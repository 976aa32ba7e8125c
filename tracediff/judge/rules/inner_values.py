"""Looks inside a region whose end agrees, since half precision can round a real fault away.

Each port splits its work in its own way, so an inner value proves nothing unless every correct
port must have it. Two kinds are known: attention's scores, and what is only summed and scaled
by the same code on both sides.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tracediff.align.model import Pair
from tracediff.judge.model import Check
from tracediff.judge.rounding.precision import is_low
from tracediff.judge.ruling_index import RulingIndex
from tracediff.measure.measurement import Measurement
from tracediff.trace.dtypes import Array
from tracediff.trace.operation_names import COPIES
from tracediff.trace.operations import LARGEST_WHOLE, Graph, Operation

SCORES = "error in the scores"

_HEADS_AXIS = {"scaled_dot_product_attention": 1, "dot_product_attention": 2}
_LINEAR = COPIES | {"add", "sub", "mul", "reshape", "transpose"}
_MOST_OPERATIONS = 100
_NEGLIGIBLE = 20
"""A score this far below its row's largest has no weight, as under any mask."""
_FEWEST_KEYS, _FEWEST_ROWS, _TRIED_ROWS = 4, 8, 32
_SCORE_NOISE, _LEAST_IN_SCORES, _UNRELATED = 10, 0.15, 1.2
_LEAST_IN_TERM = 0.035


@dataclass(frozen=True)
class InnerDifference:
    check: Check
    operations: tuple[Operation, Operation]


class InnerValues:
    def __init__(self, index: RulingIndex) -> None:
        self._index = index

    @cached_property
    def _graphs(self) -> list[Graph]:
        return [side.graph for side in self._index.sides]

    @cached_property
    def _compared(self) -> list[set[int | None]]:
        return [{pair.entries[side].made_by for pair in self._index.measured} for side in (0, 1)]

    def difference(self, pair: Pair, measured: Measurement) -> InnerDifference | None:
        if None in (pair.reference.entry.made_by, pair.candidate.entry.made_by):
            return None
        if self._index.alignment.candidate.is_replay:
            return None  # Its operations' operands were replaced after they were sampled.
        eps = self._index.precisions.of(pair)
        is_in_doubt = is_low(eps) and measured.error_size and not self._index.has_excuses
        if not is_in_doubt or self._index.first_difference:
            return None
        if any(view.size != view.entry.size for view in (pair.reference, pair.candidate)):
            return None  # The two runs hold other rows or places beside these.
        ours, theirs = map(Graph.maker, self._graphs, pair.entries)
        if not (ours and theirs):
            return None
        noise = max(eps, measured.typical_row)
        with np.errstate(all="ignore"):
            return self._in_scores(pair, ours, theirs, noise) or self._in_term(ours, theirs, eps)

    def _in_scores(
        self, pair: Pair, ours: Operation, theirs: Operation, noise: float
    ) -> InnerDifference | None:
        """A softmax hides little of large scores, but nearly all of a new model's small ones."""
        a, b = self._only_softmax(0, ours), self._only_softmax(1, theirs)
        if not (a and b):
            return None
        x, y = _scores(a, self._graphs[0]), _scores(b, self._graphs[1])
        if x is None or y is None or x.size != y.size or x.shape[-2:] != y.shape[-2:]:
            return None
        rows, others, gains = _centred(*(z.reshape(-1, z.shape[-1]) for z in (x, y)))
        if len(rows) < _FEWEST_ROWS:
            return None
        errors, rounding = _errors(rows, others), noise * float(np.median(gains))
        real = 1.0 if pair.keep is None else float(pair.keep.mean())  # Padding may hold anything.
        # A port may keep its heads or keys in another order, which a sample cannot show.
        if x.size < a.size and a.name == "softmax":
            may_be_shuffled = np.quantile(errors, 0.75 * real) > _UNRELATED
        else:
            may_be_shuffled = np.quantile(_in_any_order(rows, others), real / 2) < 3 * rounding
        allowed = math.inf if may_be_shuffled else max(_SCORE_NOISE * rounding, _LEAST_IN_SCORES)
        check = Check(SCORES, float(np.quantile(errors, 0.25 * real)), allowed)
        return None if check.holds else InnerDifference(check, (a, b))

    def _only_softmax(self, side: int, end: Operation) -> Operation | None:
        stops = self._compared[side] - {end.id}
        inside = self._graphs[side].behind(end, stops, _MOST_OPERATIONS)
        found = [x for x in inside if x.name in ("softmax", *_HEADS_AXIS) and x.id not in stops]
        return found[0] if len(found) == 1 else None

    def _in_term(self, a: Operation, b: Operation, eps: float) -> InnerDifference | None:
        """Where the code after a value is the same on both sides, nothing can make up for it."""
        for _ in range(_MOST_OPERATIONS):
            ours, theirs = self._graphs[0].operands(a), self._graphs[1].operands(b)
            if a.name != b.name or not ours or not len(ours) == len(theirs) == len(a.operands):
                return None
            if a.scalars == b.scalars and a.name not in _LINEAR:
                return None
            gaps = list(map(_gap, ours, theirs))
            apart = [n for n, gap in enumerate(gaps) if gap > eps]
            if a.scalars != b.scalars:
                check = Check(f"error in its {a.name}", _gap(a, b), _LEAST_IN_TERM)
                is_real = not (apart or check.holds) and check.observed < _UNRELATED / 2
                return InnerDifference(check, (a, b)) if is_real else None
            if len(apart) > 1 or not 0 < max(gaps) < math.inf:
                return None
            a, b = (side[gaps.index(max(gaps))] for side in (ours, theirs))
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
    is_whole = all(x.size <= LARGEST_WHOLE and len(x.shape) == 4 for x in operands[:2])
    has_bias = any(x.is_float and np.any(x.finite_sample()) for x in operands[3:])
    if len(operands) < 3 or has_bias or not is_whole:
        return None
    queries, keys = (np.moveaxis(x, _HEADS_AXIS[operation.name], 1) for x in values[:2])
    if not queries.size or not keys.size or queries.shape[1] % keys.shape[1]:
        return None
    keys = keys.repeat(queries.shape[1] // keys.shape[1], 1)
    scale = operation.scalars.get("scale")
    factor = scale if isinstance(scale, int | float) else queries.shape[-1] ** -0.5
    return queries @ keys.swapaxes(-1, -2) * factor


def _centred(ours: Array, theirs: Array) -> tuple[Array, Array, Array]:
    """Less each row's mean, which a softmax ignores; and how much that magnifies rounding."""
    live = np.logical_and(*(x > x.max(1, keepdims=True) - _NEGLIGIBLE for x in (ours, theirs)))
    counts = live.sum(1, keepdims=True)
    raw = [np.where(live, x, 0) for x in (ours, theirs)]
    a, b = (np.where(live, x - x.sum(1, keepdims=True) / counts, 0) for x in raw)
    sizes = _sizes(a, b)
    rows = (counts[:, 0] >= _FEWEST_KEYS) & (sizes > 0)
    return a[rows], b[rows], (_sizes(*raw) / sizes)[rows]


def _sizes(a: Array, b: Array) -> Array:
    sizes: Array = np.maximum(np.linalg.norm(a, axis=-1), np.linalg.norm(b, axis=-1))
    return sizes


def _errors(a: Array, b: Array) -> Array:
    errors: Array = np.linalg.norm(a - b, axis=-1) / _sizes(a, b)
    return errors


def _in_any_order(ours: Array, theirs: Array) -> list[float]:
    """For some rows, the least error against any other row in any order."""
    a, b = np.sort(ours), np.sort(theirs)
    return [float(np.nanmin(_errors(a, row))) for row in b[:: len(b) // _TRIED_ROWS + 1]]


def _gap(ours: Operation, theirs: Operation) -> float:
    a, b = ours.finite_sample(), theirs.finite_sample()
    if a is None or b is None or ours.shape != theirs.shape:
        return math.inf
    gap = float(np.linalg.norm(a - b))
    return gap and gap / float(max(np.linalg.norm(a), np.linalg.norm(b)))
