"""Judges a result by what its operations can make of the error in its sources."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tracediff.align.model import Pair
from tracediff.align.side import Side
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
_STEPS = {"round", "floor", "ceil", "trunc", "cast"}
_RANKINGS = {"sort", "argsort", "topk", "top_k", "argpartition"}
_TIPS = 8
"""A choice's chance to be tipped, in units of its scores' error over their spread."""
_UNHEARD_OF = 1e-3
_MOST_JUDGED = 0.5


class ResultRule:
    def __init__(self, index: RulingIndex) -> None:
        self._index = index

    @cached_property
    def _sides(self) -> tuple[Side, Side]:
        return self._index.reference, Side(self._index.alignment.candidate)

    def assess(self, pair: Pair, measured: Measurement) -> Assessment:
        own = int(pair.reference.entry.role is not Role.RESULT)
        graph, entry = self._sides[own].graph, pair.entries[own]
        judged = {
            made_by: ruling
            for ruling in self._index.rulings
            if (given := ruling.pair.entries[own]).role is not Role.RESULT
            if (made_by := given.made_by) is not None
        }
        maker = graph.maker(entry)
        recipe = graph.behind(maker, judged) if maker else []
        sources = [judged[operation.id] for operation in recipe if operation.id in judged]
        follows = next((ruling for ruling in sources if not ruling.status.agrees), None)
        eps = max(FLOAT32_EPS, self._index.precisions.of(pair), *self._eps_on_the_way(pair))
        errors: dict[Operation, float] = {}
        for operation in recipe:
            operands = [(x, errors[x]) for x in graph.operands(operation) if x in errors]
            errors[operation] = (
                _error_in(judged[operation.id], eps)
                if operation.id in judged
                else _error_after(operation, operands, eps)
            )
        error = errors[maker] if maker else math.inf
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
        for side, entry in zip(self._sides, pair.entries, strict=True):
            if maker := side.graph.maker(entry):
                found += side.graph.behind(maker, side.root_tensors_by_maker)
        return [dtype_named(operation.dtype).eps for operation in found]


def _error_in(source: Ruling, eps: float) -> float:
    return 0.0 if is_discrete(source.pair) else max(source.measurement.worst_row, eps / 2)


def _error_after(
    operation: Operation, operands: Sequence[tuple[Operation, float]], eps: float
) -> float:
    """The relative error of an operation's result, given that of each operand."""
    if not operands:  # Each side worked it out for itself.
        return after_many_calls(eps).typical / 16 * operation.is_float
    relative = max(error for _, error in operands)
    if not relative:
        return eps / 2 * operation.is_float
    is_step = operation.name in _STEPS and not (operation.name == "cast" and operation.is_float)
    absolute = max(error * _size(operand) for operand, error in operands if error)
    if (is_step or not operation.is_float) and any(x.is_float and e for x, e in operands):
        spread = max(_spread(operand) for operand, _ in operands if operand.is_float)
        rivals = operation.shape[-1] if operation.name in _RANKINGS and operation.shape else 1
        chance = _TIPS * rivals * absolute / (1.0 if is_step else spread or math.inf)
        return _after_tips(chance, operation.size)
    if operation.name in MOVES or operation.name in _KEEP_RELATIVE_ERROR:
        return relative
    if operation.name in _EXPONENTIALS:
        return max(relative, absolute)
    # Any other may add its operands up, and they may cancel.
    terms = (
        max(x.size for x, _ in operands) / (operation.size or 1) if operation.name == "sum" else 1
    )
    return max(relative, absolute * math.sqrt(terms) / (_size(operation) or 1e-300))


def _after_tips(chance: float, count: int) -> float:
    """The root mean square error of so many choices, where a tipped one is twice their size."""
    expected = min(chance, 1.0) * count
    if expected < _UNHEARD_OF:
        return 0.0
    return 2 * math.sqrt(min((expected + 3 * math.sqrt(expected) + 1) / count, 1.0))


def _tipped(error: float, count: int) -> int:
    return math.ceil(min(error / 2, 1.0) ** 2 * count)


def _size(operation: Operation) -> float:
    values = operation.finite_sample()
    return math.inf if values is None else float(np.sqrt(np.mean(values**2)))


def _spread(operation: Operation) -> float:
    values = operation.finite_sample()
    return 1.0 if values is None else float(values.std()) or _size(operation)
