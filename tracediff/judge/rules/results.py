"""Judges a result by what its operations can make of the error in its sources."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tracediff.align.model import Pair
from tracediff.judge.model import Assessment, Check, Ruling
from tracediff.judge.rounding.noise import ERROR, Noise, after_many_calls, after_one_call
from tracediff.judge.rounding.precision import FLOAT32_EPS
from tracediff.judge.rules.plain import is_discrete
from tracediff.judge.ruling_index import RulingIndex
from tracediff.measure.measurement import Measurement
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Role
from tracediff.trace.operation_names import MOVES
from tracediff.trace.operations import Operation

TIPPED = "near ties in its sources can account for it"
DROWNED = "the rounding in its sources could account for any difference"

_KEEP_RELATIVE_ERROR = {"mul", "div", "normalize", "norm", "sqrt", "rsqrt", "abs", "neg"}
_EXPONENTIALS = {"exp", "softmax", "sigmoid"}
_ROUNDINGS = {"round", "floor", "ceil", "trunc"}
_RANKINGS = {"sort", "argsort", "topk", "top_k", "argpartition"}
_TIPS = 8
"""A choice's chance to be tipped, in units of its scores' error over their spread."""
_UNHEARD_OF = 1e-3
_MOST_JUDGED = 0.5


class ResultRule:
    def __init__(self, index: RulingIndex) -> None:
        self._index = index

    @cached_property
    def _judged(self) -> list[dict[int | None, Ruling]]:
        """For each side, the rulings by the operation that made their tensor. Results come last."""
        rulings = [ruling for ruling in self._index.rulings if not ruling.pair.is_of_results]
        return [
            {ruling.pair.entries[side].made_by: ruling for ruling in rulings} for side in (0, 1)
        ]

    def assess(self, pair: Pair, measured: Measurement) -> Assessment:
        own = int(pair.reference.entry.role is not Role.RESULT)
        graph, entry = self._index.sides[own].graph, pair.entries[own]
        judged = self._judged[own]
        maker = graph.maker(entry)
        recipe = graph.behind(maker, judged) if maker else []
        sources = [judged[operation.id] for operation in recipe if operation.id in judged]
        follows = next((ruling for ruling in sources if not ruling.status.agrees), None)
        eps = max(FLOAT32_EPS, self._index.precisions.of(pair), *self._eps_on_the_way(pair))
        values: dict[Operation, _Value] = {}
        for operation in recipe:
            operands = [values[x] for x in graph.operands(operation) if x in values]
            values[operation] = (
                _judged(operation, judged[operation.id], eps)
                if operation.id in judged
                else _computed(operation, operands, eps)
            )
        error = values[maker].error if maker else math.inf
        if is_discrete(pair):
            is_tipped = pair.is_measurable and measured.outside <= _tipped(error, measured.elements)
            return Assessment([Check(ERROR, measured.outside, 0)], follows, TIPPED * is_tipped)
        allowed = min(after_one_call(Noise.even(error), eps).typical, max(4 * error, 1e-3))
        check = Check(ERROR, measured.relative_error, min(allowed, _MOST_JUDGED))
        is_drowned = allowed > _MOST_JUDGED and not follows
        return Assessment([check], follows, DROWNED * is_drowned)

    def _eps_on_the_way(self, pair: Pair) -> list[float]:
        """Either side may go through a narrower type than its result has."""
        found = []
        for side, entry in zip(self._index.sides, pair.entries, strict=True):
            if maker := side.graph.maker(entry):
                found += side.graph.behind(maker, side.root_tensors_by_maker)
        return [dtype_named(operation.dtype).eps for operation in found]


@dataclass(frozen=True)
class _Value:
    operation: Operation
    error: float
    """Relative to its size."""
    size: float | None
    """Its root mean square, if it was sampled."""
    spread: float | None

    @classmethod
    def of(cls, operation: Operation, error: float, size: float | None = None) -> "_Value":
        if (sample := operation.finite_sample()) is None or not sample.size:
            return cls(operation, error, size, size)
        size = float(np.sqrt(np.mean(sample**2)))
        return cls(operation, error, size, float(sample.std()) or size)

    @property
    def absolute_error(self) -> float:
        return self.error and (math.inf if self.size is None else self.error * self.size)


def _judged(operation: Operation, source: Ruling, eps: float) -> _Value:
    error = 0.0 if is_discrete(source.pair) else max(source.measurement.worst_row, eps / 2)
    return _Value.of(operation, error, source.measurement.reference_size)


def _computed(operation: Operation, operands: Sequence[_Value], eps: float) -> _Value:
    name, own = operation.name, _Value.of(operation, 0.0)
    if not operands:  # Each side worked it out for itself.
        return replace(own, error=after_many_calls(eps).typical / 16 * operation.is_float)
    if own.size is None and name in MOVES:
        own = _Value.of(operation, 0.0, operands[0].size)
    relative = max(operand.error for operand in operands)
    absolute = max(operand.absolute_error for operand in operands)
    scores = [operand for operand in operands if operand.operation.is_float and operand.error]
    if not relative:
        error = eps / 2 * operation.is_float
    elif scores and (name in _ROUNDINGS or not operation.is_float):
        is_rounded = name in _ROUNDINGS or name == "cast"
        gap = 1.0 if is_rounded else max(operand.spread or 0.0 for operand in scores)
        rivals = operation.shape[-1] if name in _RANKINGS and operation.shape else 1
        error = _after_tips(_TIPS * rivals * absolute / gap if gap else 1.0, operation.size)
    elif name in MOVES or name in _KEEP_RELATIVE_ERROR:
        error = relative
    elif name in _EXPONENTIALS:
        error = max(relative, absolute)
    else:  # Any other may add its operands up, and they may cancel.
        terms = operands[0].operation.size / (operation.size or 1) if name == "sum" else 1
        error = max(relative, absolute * math.sqrt(terms) / own.size) if own.size else math.inf
    return replace(own, error=error)


def _after_tips(chance: float, count: int) -> float:
    """The root mean square error of so many choices, where a tipped one is twice their size."""
    expected = min(chance, 1.0) * count
    if expected < _UNHEARD_OF:
        return 0.0
    return 2 * math.sqrt(min((expected + 3 * math.sqrt(expected) + 1) / count, 1.0))


def _tipped(error: float, count: int) -> int:
    return math.ceil(min(error / 2, 1.0) ** 2 * count)
