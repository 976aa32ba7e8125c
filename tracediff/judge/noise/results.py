"""Estimates the error of a result, by carrying its sources' error through its operations."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tracediff.grouping import grouped
from tracediff.judge import margins, tuning
from tracediff.judge.checks import is_discrete
from tracediff.judge.context import PairContext
from tracediff.judge.history import History, remembered
from tracediff.judge.model import Reason, Ruling
from tracediff.judge.noise import drift
from tracediff.judge.noise.allowance import Allowance, TermName, term
from tracediff.judge.noise.precision import FLOAT32_EPS
from tracediff.judge.noise.rounding import after_one_call, after_whole_model
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Role
from tracediff.trace.operation_names import MOVES, NUMPY
from tracediff.trace.operations import Operation
from tracediff.trace.stages import Stage

_PRODUCTS = {"mul", "div"}
_KEEP_RELATIVE_ERROR = {"normalize", "norm", "sqrt", "rsqrt", "abs", "neg"}
_EXPONENTIALS = {"exp", "softmax", "sigmoid"}
_ROUNDINGS = {"round", "floor", "ceil", "trunc"}
_RANKINGS = {"sort", "argsort", "topk", "top_k", "argpartition"}
_OF_WEIGHTS = (Role.PARAMETER, Role.BUFFER, Role.GRADIENT)
TIPPED_ERROR = 2
"""The relative error of a choice that went the other way, which is the most that any can be."""


def of_result(context: PairContext) -> Allowance:
    """For a result: its `estimate`, up to a ceiling beyond which only an experiment can tell."""
    if is_discrete(context.pair):
        return estimate(context)
    return _with_known_errors(estimate(context).at_most(_ceiling(context)), context)


def least_of_result(context: PairContext) -> Allowance:
    """The floor under measured noise: what one call may make of its sources' error."""
    if is_discrete(context.pair):
        return estimate(context)
    errors = (source.measurement.typical_row for source in context.recipe.sources.values())
    given = term(TermName.INPUT_ERROR, max(errors, default=0.0))
    ordinary = after_one_call(given, _eps_of(context))
    return _with_known_errors(estimate(context).at_most(ordinary), context)


def estimate(context: PairContext) -> Allowance:
    """A gain on the error that a result's operations can make of their sources'."""
    eps = _eps_of(context)
    carried = term(TermName.RESULT_ERROR, _carried_error(context, eps))
    if is_discrete(context.pair):
        return carried
    # The estimate is already a bound, so it needs a call's whole gain only while it is tiny.
    most = carried.times(TermName.ONE_CALL, tuning.RESULT_GAIN)
    most = most.at_least(term(TermName.CEILING, tuning.LEAST_RESULT_CEILING))
    allowed = after_one_call(carried, eps).at_most(most)
    return allowed.at_most(term(TermName.CEILING, tuning.MOST_JUDGED_ERROR))


def _ceiling(context: PairContext) -> Allowance:
    errors = (source.measurement.worst_row for source in context.recipe.sources.values())
    given = term(TermName.INPUT_ERROR, max([_eps_of(context) / 2, *errors]))
    ordinary = given.times(TermName.ORDINARY_RESULT, tuning.ORDINARY_RESULT_GAIN)
    return ordinary.at_least(term(TermName.CEILING, tuning.LEAST_RESULT_CEILING))


def _with_known_errors(allowed: Allowance, context: PairContext) -> Allowance:
    """The allowance, widened for error that the recorded operations do not show.

    Digits lost in printing are always added. A result computed partly in NumPy also gets floors for
    a whole model's rounding, the gradients' error and a training's drift.
    """
    size = context.measured.size or 1.0
    if context.recipe.is_unwatched:
        allowed = allowed.at_least(after_whole_model(FLOAT32_EPS))
        in_gradients = term(TermName.GRADIENT_ERROR, _gradient_error(context.history))
        allowed = allowed.at_least(in_gradients.times(TermName.ONE_CALL, tuning.RESULT_GAIN))
        drifted = term(TermName.DRIFT, _drift_in(context) if _trains(context.history) else 0.0)
        allowed = allowed.at_least(drifted)
    resolution = max(entry.resolution for entry in context.pair.entries)
    return allowed.plus(TermName.DIGITS, resolution / size)


@remembered
def _trains(history: History) -> bool:
    return any(ruling.entry.stage is Stage.UPDATES for ruling in history.rulings)


@remembered
def _gradient_error(history: History) -> float:
    """The largest relative error of any gradient that passed, or 0 if the program trains.

    A program that does not train may compute its results from gradients.
    """
    gradients = (r for r in history.rulings if r.entry.stage is Stage.GRADIENTS and r.is_rounding)
    errors = (ruling.measurement.relative_error for ruling in gradients)
    return 0.0 if _trains(history) else max(errors, default=0.0)


def _drift_in(context: PairContext) -> float:
    """The relative error that a training's drift may leave in a result.

    It is a multiple of the outputs' drift. A result with as many elements as some weight may be
    made of weights or updates, so their drift counts too.
    """
    history, size = context.history, context.measured.size or 1.0
    in_outputs = tuning.RESULT_GAIN * drift.seen_by_the_end(history)
    if not (alike := _weights_by_size(history).get(context.entry.size)) or context.entry.size == 1:
        return in_outputs
    weights = [ruling for ruling in alike if ruling.entry.stage is not Stage.GRADIENTS]
    moved = tuning.RESULT_GAIN * max((r.measurement.error_size for r in weights), default=0.0)
    if any(ruling.is_excused_as(Reason.ZERO_GRADIENT) for ruling in alike):
        moved += drift.walk_by_noise(history, alike)
    in_updates = tuning.RESULT_GAIN * drift.seen_in_updates(history, drift.last_step(history))
    return max(in_outputs, in_updates, moved / size)


@remembered
def _weights_by_size(history: History) -> Mapping[int, list[Ruling]]:
    """The rulings that agree on weights and their gradients."""
    rulings = (r for r in history.rulings if r.status.agrees and r.entry.role in _OF_WEIGHTS)
    return grouped(rulings, lambda ruling: ruling.entry.size)


def _eps_of(context: PairContext) -> float:
    return max(FLOAT32_EPS, context.eps, *_eps_on_the_way(context))


def _eps_on_the_way(context: PairContext) -> list[float]:
    """The precisions that either side went through, which may be coarser than its result's."""
    found = []
    for side, entry in zip(context.history.sides, context.pair.entries, strict=True):
        if maker := side.graph.maker(entry):
            found += side.graph.behind(maker, side.root_tensors_by_maker)
    return [dtype_named(operation.dtype).eps for operation in found]


@dataclass(frozen=True)
class _Value:
    """What is known of one operation's output."""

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


def _carried_error(context: PairContext, eps: float) -> float:
    recipe = context.recipe
    values: dict[Operation, _Value] = {}
    for operation in recipe.operations:
        if source := recipe.sources.get(operation):
            values[operation] = _judged(operation, source, eps)
        else:
            operands = [values[x] for x in recipe.graph.operands(operation) if x in values]
            values[operation] = _computed(operation, operands, eps)
    return values[recipe.last].error if recipe.last else math.inf


def _judged(operation: Operation, source: Ruling, eps: float) -> _Value:
    error = 0.0 if is_discrete(source.pair) else max(source.measurement.worst_row, eps / 2)
    return _Value.of(operation, error, source.measurement.reference_size)


def _computed(operation: Operation, operands: Sequence[_Value], eps: float) -> _Value:
    name, own = operation.name, _Value.of(operation, 0.0)
    if not operands:  # Each side worked it out for itself.
        error = tuning.UNSEEN_OPERAND_SHARE * after_whole_model(eps).limit.typical
        return replace(own, error=error) if operation.is_float else own
    if own.size is None and name in MOVES:
        own = _Value.of(operation, 0.0, operands[0].size)
    relative = max(operand.error for operand in operands)
    absolute = max(operand.absolute_error for operand in operands)
    scores = [operand for operand in operands if operand.operation.is_float and operand.error]
    if not relative:
        error = eps / 2 if operation.is_float else 0.0
    elif scores and (name in _ROUNDINGS or not operation.is_float):
        error = _error_of_choices(operation, scores, absolute)
    elif name in _PRODUCTS:
        error = sum(operand.error for operand in operands)
    elif name in MOVES or name in _KEEP_RELATIVE_ERROR:
        error = relative
    elif name in _EXPONENTIALS:
        error = max(relative, absolute)
    else:  # Any other may add its operands up, and they may cancel.
        terms = operands[0].operation.size / (operation.size or 1) if name == "sum" else 1
        factors = max([1, *_exponents(operation)])
        summed = absolute * math.sqrt(terms) / own.size if own.size else math.inf
        error = max(factors * relative, summed)
    return replace(own, error=error)


def _exponents(operation: Operation) -> list[float]:
    given = operation.scalars.values() if operation.name == "pow" else ()
    return [abs(x) for x in given if isinstance(x, int | float)]


def _error_of_choices(operation: Operation, scores: Sequence[_Value], error: float) -> float:
    """The root mean square error of a rounding, a comparison or a ranking of noisy scores."""
    is_rounded = operation.name in _ROUNDINGS or operation.name == "cast"
    spacing = 1.0 if is_rounded else max(operand.spread or 0.0 for operand in scores)
    if operation.name in _RANKINGS and operation.shape:
        spacing /= operation.shape[-1] or 1
    elif operation.name == NUMPY and operation.sample is not None:
        spacing /= max(np.unique(operation.sample).size, 1)  # It may have ranked, or rounded.
    chance = float(margins.tip_chance(margins.peak_error(error), spacing))
    tipped = margins.most_tips(chance * operation.size)
    return tipped and TIPPED_ERROR * math.sqrt(min(tipped / operation.size, 1.0))
