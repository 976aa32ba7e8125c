"""Causes that lie in the code that made a model's input."""

from itertools import permutations

import numpy as np

from tracediff.explain.context import Cause, FaultContext
from tracediff.explain.detectors import arithmetic, operations, rearrangements
from tracediff.explain.wording import check_text
from tracediff.judge.model import Quantity
from tracediff.text import listed
from tracediff.trace.dtypes import Array
from tracediff.trace.model import Role
from tracediff.trace.stages import Stage

_DIFFERENT = "the two sides were given different inputs"
_COLOURS = 3
_MOST_SPECIAL = 3


def other_shape(context: FaultContext) -> Cause | None:
    if (
        context.entry.stage is not Stage.INPUTS
        or context.ruling.check.quantity is not Quantity.SHAPE
    ):
        return None
    special = None if context.ruling.pair.is_sampled else _special_tokens(context)
    return special or Cause("inputs", _DIFFERENT, check_text(context.ruling.check))


def different_inputs(context: FaultContext) -> Cause | None:
    ruling = context.ruling
    if context.entry.stage is not Stage.INPUTS:
        return None
    if ruling.pair.is_sampled:
        return Cause("inputs", _DIFFERENT, check_text(ruling.check))
    if cause := _channel_order(context) or _between_calls(context) or _normalisation(context):
        return cause
    how = rearrangements.shifted(context) or arithmetic.factor_or_offset(context)
    unequal = f"{ruling.measurement.outside:,} of {context.entry.size:,} elements are unequal"
    return Cause("inputs", _DIFFERENT, how.evidence if how else unequal)


def _special_tokens(context: FaultContext) -> Cause | None:
    views = context.ruling.pair.present
    if len(views) < 2 or not all(v.dtype.kind == "integer" and len(v.shape) <= 2 for v in views):
        return None
    ref, cand = (np.atleast_2d(view.read()) for view in views)
    short, long = sorted((ref, cand), key=lambda tokens: tokens.shape[1])
    extra = long.shape[1] - short.shape[1]
    for start in range(extra + 1) if len(short) == len(long) and 0 < extra <= _MOST_SPECIAL else ():
        stop = start + short.shape[1]
        # Only a row without padding ends in its last token.
        for row in np.flatnonzero((long[:, start:stop] == short).all(1))[:1]:
            ends = {"start": long[row, :start], "end": long[row, stop:]}
            where = [
                f"{listed(ids.tolist())} at the {end}" for end, ids in ends.items() if ids.size
            ]
            side = "reference" if long is ref else "candidate"
            evidence = f"only the {side} has {' and '.join(where)}"
            return Cause("inputs", "special tokens that only one side adds", evidence)
    return None


def _colour_axes(values: Array) -> list[int]:
    return [axis for axis, size in enumerate(values.shape) if size == _COLOURS and values.ndim > 2]


def _channel_order(context: FaultContext) -> Cause | None:
    ref = context.values[0]
    for axis in _colour_axes(ref)[::-1]:
        for order in list(permutations(range(_COLOURS)))[1:]:
            if axis and context.is_explained_by(ref.take(order, axis)):
                evidence = f"the candidate's channels are the reference's {listed(order)}"
                return Cause("inputs", "the order of the channels, as RGB against BGR", evidence)
    return None


def _normalisation(context: FaultContext) -> Cause | None:
    """Of an image: a factor and an offset for each channel."""
    ref, cand = context.values
    if context.ruling.pair.reference.dtype.is_exact:
        return None
    for axis in _colour_axes(ref)[::-1]:
        rest = tuple(n for n in range(ref.ndim) if n != axis)
        a, b = (side - side.mean(rest, keepdims=True) for side in (ref, cand))
        factor = (a * b).sum(rest, keepdims=True) / (a * a).sum(rest, keepdims=True)
        offset = (cand - factor * ref).mean(rest, keepdims=True)
        if context.is_explained_by(factor * ref + offset):
            times, plus = (", ".join(f"{x:.3g}" for x in v.round(6).flat) for v in (factor, offset))
            evidence = f"its channels are the reference's times ({times}), plus ({plus})"
            return Cause("inputs", "the normalisation of the input", evidence)
    return None


def _between_calls(context: FaultContext) -> Cause | None:
    region_side, trace = context.region[1], context.judgement.alignment.candidate
    if not (region_side and region_side.operations) or context.ruling.pair.reference.dtype.is_exact:
        return None
    outputs = {entry.made_by for entry in trace if entry.role is Role.OUTPUT}
    behind = region_side.graph.behind(region_side.operations[-1], outputs)
    if not any(x.id in outputs and x.is_float for x in behind[:-1]):
        return None
    how = operations.other_operations(context)
    evidence = how.text if how else "the last call's result agrees, and what is made of it does not"
    return Cause("inputs", "the code between two calls, such as a scheduler's step", evidence)
