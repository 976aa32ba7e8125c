"""Recognises how each side normalised a module's input."""

from collections.abc import Callable, Mapping

import numpy as np

from tracediff.explain.context import Cause, FaultContext, relative_error, values_of
from tracediff.explain.detectors.arithmetic import fitted_factor
from tracediff.trace.dtypes import Array
from tracediff.trace.model import Role

_FEWEST_ROWS = 4
_TINY = 1e-5


def _rms(x: Array) -> Array:
    normalised: Array = x / np.sqrt(np.mean(x**2, -1, keepdims=True) + _TINY)
    return normalised


_KINDS: Mapping[str, Callable[[Array], Array]] = {
    "no normalisation": lambda x: x,
    "RMS normalisation": _rms,
    "layer normalisation, which subtracts the mean": lambda x: _rms(x - x.mean(-1, keepdims=True)),
}


def variant(context: FaultContext) -> Cause | None:
    if (rows := _rows(context)) is None:
        return None
    given, *results = rows
    fits = [{kind: _misfit(f(given), y) for kind, f in _KINDS.items()} for y in results]
    ref, cand = (min(fit, key=fit.__getitem__) for fit in fits)
    left = max(fits[0][ref], fits[1][cand])
    if ref == cand or left > min(max(context.allowed, 1e-3), 0.3 * context.error):
        return None
    evidence = f"the reference applies {ref}, and the candidate {cand}"
    return Cause("normalization", "a different kind of normalisation", evidence)


def eps(context: FaultContext) -> Cause | None:
    """Each row is rescaled by as much as a different eps would, given that row's variance."""
    if (rows := _rows(context)) is None:
        return None
    given, ref, cand = rows
    bias = _bias(context, ref.shape[-1])
    ref, cand = ref - bias, cand - bias
    limit = min(context.allowed, 0.3 * relative_error(ref, cand))
    if relative_error(ref * fitted_factor(ref, cand), cand) <= limit:
        return None
    region_side = fitted_factor(ref, cand, (-1,)) ** -2.0 - 1
    for variance in (given.var(-1, keepdims=True), np.mean(given**2, -1, keepdims=True)):
        change = float(np.median(region_side * variance))
        rescaled = ref / np.sqrt(1 + change / variance)
        if abs(change) < 0.1 and relative_error(rescaled, cand) <= limit:
            direction = "larger" if change > 0 else "smaller"
            evidence = f"each row is rescaled as by an eps {abs(change):.1e} {direction}"
            return Cause("eps", "a different eps in a normalisation", evidence)
    return None


def _rows(context: FaultContext) -> list[Array] | None:
    """The rows of a module's only input and of its two results, less those that are padding."""
    inputs = [ruling for ruling in context.operands() if ruling.entry.role is Role.INPUT]
    if context.entry.role is not Role.OUTPUT or context.values[0].ndim < 2 or len(inputs) != 1:
        return None
    given = values_of(inputs[0].pair)[0]
    if given.shape != context.values[0].shape:
        return None
    real = np.ptp(given, axis=-1) > 0
    return [x[real] for x in (given, *context.values)] if real.sum() >= _FEWEST_ROWS else None


def _misfit(normalised: Array, result: Array) -> float:
    """What is left once each channel has been given its best gain and bias."""
    x, y = normalised - normalised.mean(0), result - result.mean(0)
    return relative_error(x * fitted_factor(x, y, (0,)) + result.mean(0), result)


def _bias(context: FaultContext, length: int) -> Array:
    wanted = context.entry.root, f"{context.entry.path}.bias", context.entry.step, (length,)
    for ruling in context.judgement.rulings:
        if (ruling.entry.root, ruling.entry.name, ruling.entry.step, ruling.entry.shape) == wanted:
            return values_of(ruling.pair)[0]
    return np.zeros(length)
