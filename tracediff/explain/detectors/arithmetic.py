"""Causes that are simple arithmetic on the right answer: a factor, an offset, an eps, a clamp."""

from collections.abc import Iterator

import numpy as np

from tracediff.explain.axes import Axis
from tracediff.explain.context import Cause, FaultContext, elements_of
from tracediff.judge.model import Ruling
from tracediff.trace.dtypes import Array

ONLY_ROUNDING = "what remains is rounding"
_FEWEST_TO_FIT = 4
_SMALLEST_FACTOR = 0.01


def factor_or_offset(context: FaultContext) -> Cause | None:
    ref, cand = context.values
    if ref.size < _FEWEST_TO_FIT or not cand.any():
        return None
    real = (ref != 0) | (cand != 0) if context.ruling.pair.keep is not None else np.True_
    factor = float(fitted_factor(ref, cand))
    if context.is_explained_by(factor * ref):
        evidence = f"candidate = {figure(factor)} x reference; {ONLY_ROUNDING}"
        return Cause("factor", "a constant factor (a scale)", evidence)
    offset = float(np.mean(cand - ref, where=real))
    if context.is_explained_by(ref + offset * real):
        evidence = f"candidate = reference {'+-'[offset < 0]} {abs(offset):.4g}; {ONLY_ROUNDING}"
        return Cause("offset", "a constant offset", evidence)
    return None


def factor_or_offset_along_axis(context: FaultContext) -> Cause | None:
    ref, cand = context.values
    if ref.ndim < 2:
        return None
    channel = context.axes.index(Axis.CHANNEL) if Axis.CHANNEL in context.axes else ref.ndim - 1
    others = tuple(axis for axis in range(ref.ndim) if axis != channel)
    real = (ref != 0) | (cand != 0)
    for name, over in (("row", (channel,)), ("channel", others)):
        if np.prod([ref.shape[axis] for axis in over]) < 2 or ref.size < 4 * _FEWEST_TO_FIT:
            continue
        offsets = (cand - ref).sum(over, keepdims=True) / np.maximum(
            real.sum(over, keepdims=True), 1
        )
        if context.is_explained_by(ref + offsets * real):
            text = "an offset for each channel (a bias missing, or added twice)"
            evidence = f"offsets of {_span(offsets)}; {ONLY_ROUNDING}"
            return Cause(
                "offset", text if name == "channel" else "an offset for each row", evidence
            )
        factors = fitted_factor(ref, cand, over)
        if context.is_explained_by(ref * factors):
            hint = "a gain" if name == "channel" else "a normalisation"
            evidence = f"factors of {_span(factors[ref.any(over, keepdims=True)])}; {ONLY_ROUNDING}"
            return Cause("factor", f"a factor for each {name} ({hint})", evidence)
    return None


def missing_term(context: FaultContext) -> Cause | None:
    ref, cand = context.values
    for operand, term in _terms(context):
        sign = np.sign(np.sum(term * (cand - ref)))
        if context.is_explained_by(ref + sign * term):
            text = "a term of a sum, such as a residual connection, on one side only"
            evidence = (
                f"candidate = reference {'+-'[int(sign < 0)]} {operand.entry.name}; {ONLY_ROUNDING}"
            )
            return Cause("residual", text, evidence)
    return None


def scaled_branch(context: FaultContext) -> Cause | None:
    """What is added to an operand, such as an adapter's or a residual branch, has another scale."""
    ref, cand = context.values
    for operand, trunk in _terms(context):
        factor = float(fitted_factor(ref - trunk, cand - trunk))
        if abs(factor) > _SMALLEST_FACTOR and context.is_explained_by(
            trunk + factor * (ref - trunk)
        ):
            added = f"what is added to {operand.entry.name}"
            evidence = f"{added} is {figure(factor)} x the reference's; {ONLY_ROUNDING}"
            return Cause("factor", "the scale of a branch, such as an adapter's", evidence)
    return None


def clamp(context: FaultContext) -> Cause | None:
    """One side is the other, cut off at a limit or squashed towards it by tanh."""
    ref, cand = context.values
    for side, free, held in (("candidate", ref, cand), ("reference", cand, ref)):
        if free.size < 16 or np.ptp(held) >= np.ptp(free) or not np.ptp(held):
            continue
        if _fits(context, np.clip(free, held.min(), held.max()), held):
            evidence = f"the {side} is the other, clipped to {_span(held)}"
            return Cause("clamp", "a clamp on one side only", evidence)
        largest = np.abs(free).argmax()
        x, y = abs(free.flat[largest]), abs(held.flat[largest])
        caps = y * (1 + np.geomspace(1e-6, 1e3, 4000))
        cap = float(caps[np.abs(caps * np.tanh(x / caps) - y).argmin()])
        if _fits(context, cap * np.tanh(free / cap), held):
            evidence = f"the {side} is {cap:.3g} x tanh(the other / {cap:.3g})"
            return Cause("clamp", "a soft cap on one side only", evidence)
    return None


def fitted_factor(ref: Array, cand: Array, over: tuple[int, ...] | None = None) -> Array:
    """The least-squares factor from the reference to the candidate."""
    sums = (np.sum(ref * side, over, keepdims=over is not None) for side in (cand, ref))
    factor: Array = np.nan_to_num(np.divide(*sums), nan=1.0)
    return factor


def figure(factor: float) -> str:
    """With enough digits to show how it differs from 1."""
    return f"{factor:.4g}" if abs(factor - 1) > 0.01 else f"{factor:.7g}"


def _terms(context: FaultContext) -> Iterator[tuple[Ruling, Array]]:
    """The operands that could be added to the result, with the reference's values."""
    shape, ref = context.ruling.pair.reference.shape, context.values[0]
    alike = (ruling for ruling in context.operands() if ruling.pair.reference.shape == shape)
    for operand in alike if ref.size >= _FEWEST_TO_FIT else ():
        if (term := elements_of(operand.pair)[0]).shape == ref.shape:
            yield operand, term


def _fits(context: FaultContext, prediction: Array, held: Array) -> bool:
    gap = np.linalg.norm(context.values[1] - context.values[0])
    remaining = np.linalg.norm(prediction - held)
    return bool(remaining <= min(0.2 * gap, max(context.allowed, 1e-3) * np.linalg.norm(held)))


def _span(values: Array) -> str:
    return f"{values.min():.4g} to {values.max():.4g}"
