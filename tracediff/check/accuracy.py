"""Finds which side's kernels are less accurate, by holding both to the reference in float32.

Two half-precision kernels may be close to each other by the rounding of their type, though one has
ten times the other's error.
"""

from collections.abc import Mapping

from tracediff.judge import tuning
from tracediff.judge.model import Check, Judgement, Quantity, Reason, Ruling
from tracediff.judge.noise.measured import ValueKey, value_key
from tracediff.judge.noise.precision import is_low
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Role


def has_half_kernels(judgement: Judgement) -> bool:
    return bool(_of_half_kernels(judgement))


def inaccurate(reference: Judgement, candidate: Judgement) -> dict[ValueKey, Check]:
    """The values in which the candidate has several times the reference's error.

    Each judgement is of one side, with the reference in float32 as its own reference.
    """
    own, other = _of_half_kernels(reference), _of_half_kernels(candidate)
    found = {}
    for key in own.keys() & other.keys():
        rounding = tuning.ROUNDING_RMS * max(own[key].eps, other[key].eps)
        floor = max(own[key].measurement.relative_error, rounding)
        ratio = other[key].measurement.relative_error / floor
        found[key] = Check(Quantity.ERROR_RATIO, ratio, tuning.MOST_ERROR_RATIO)
    return {key: check for key, check in found.items() if not check.holds}


def _of_half_kernels(judgement: Judgement) -> Mapping[ValueKey, Ruling]:
    """Not a swept case, whose odd values make sound algorithms noisy, nor a gradient of zero."""
    calls = judgement.alignment.reference.calls
    return {
        value_key(entry): ruling
        for ruling in judgement.rulings
        if (entry := ruling.entry).role in (Role.OUTPUT, Role.INPUT_GRADIENT)
        if entry.call is not None and calls[entry.call].is_lone_kernel and entry.floor is None
        if is_low(dtype_named(ruling.pair.candidate.entry.dtype).eps)
        if ruling.measurement.elements >= tuning.LEAST_FOR_ERROR_RATIO
        if ruling.measurement.relative_error < tuning.MOST_JUDGED_ERROR
        if not ruling.is_excused_as(Reason.ZERO_GRADIENT)
    }
