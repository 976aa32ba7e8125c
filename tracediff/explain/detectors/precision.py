"""Causes that lie in the number format: overflow, and less precision than the type says."""

import numpy as np

from tracediff.explain.context import Cause, FaultContext, elements_of
from tracediff.judge.model import Quantity
from tracediff.judge.noise.precision import coarsest_type, is_low, stored_eps
from tracediff.trace.dtypes import Array, dtype_named
from tracediff.trace.stages import Stage

_LOWER = "lower precision than the dtype says"
_FLOAT16_MAX = 65504
_MANTISSA_BITS = {"8-bit floats": 3, "bfloat16": 7, "float16 or TF32": 10}


def non_finite(context: FaultContext) -> Cause | None:
    measured, pair = context.ruling.measurement, context.ruling.pair
    if not (measured.unequal_non_finite or context.ruling.check.quantity is Quantity.SHARED_NAN):
        return None
    if origin := context.divergence.origin:
        evidence = f"it begins at the padded positions of {origin.entry.name}"
        return Cause("nan", "a NaN that leaks from padding, as from a fully masked row", evidence)
    if measured.candidate_infinities != measured.reference_infinities and pair.is_measurable:
        has_more = measured.candidate_infinities > measured.reference_infinities
        side = "candidate" if has_more else "reference"
        largest = max(float(np.abs(values).max()) for values in context.values)
        evidence = f"the {side} has infinities in {getattr(pair, side).entry.dtype}"
        return Cause("overflow", "overflow", f"{evidence}, and the values reach {largest:.3g}")
    if "float16" in (entry.dtype for entry in pair.entries):
        for operand in context.operands():
            largest = float(np.abs(elements_of(operand.pair)[0]).max(initial=0))
            if largest**2 > _FLOAT16_MAX:
                evidence = f"{operand.entry.name} reaches {largest:.3g}, too much to square"
                return Cause("overflow", "overflow in float16, which leads to NaN", evidence)
    return Cause("nan", "a NaN begins here", "everything that it is computed from is finite")


def lost_in_half_precision(context: FaultContext) -> Cause | None:
    """The same code agrees in float32, so its logic is right."""
    ruling = context.ruling
    if not ruling.is_replayed or ruling.doubt:
        return None
    evidence = "it agrees in a float32 replay"
    if ruling.noise and ruling.noise.typical:
        ratio = max(
            ruling.measurement.typical_row / ruling.noise.typical,
            ruling.measurement.worst_row / ruling.noise.worst,
        )
        dtype = max(map(coarsest_type, context.judgement.alignment.traces), key=_eps)
        evidence += f", but has {ratio:.3g} x the error of the reference's own code in {dtype}"
    return Cause("precision", "too little precision, and no wrong logic", evidence)


def _eps(dtype: str) -> float:
    return dtype_named(dtype).eps


def rounded_values(context: FaultContext) -> Cause | None:
    """One side's values all fit a narrower format, and the other's do not."""
    ref, cand = context.values
    if ref.size < 8 or not (np.ptp(ref) and np.ptp(cand)):
        return None
    for name, bits in _MANTISSA_BITS.items():
        fits = [np.array_equal(_rounded(side, bits), side) for side in (ref, cand)]
        is_coarser = 2.0**-bits > stored_eps(context.ruling.pair)
        if fits[0] != fits[1] and is_coarser and context.error < min(4 * 2.0**-bits, 0.1):
            side = "reference" if fits[0] else "candidate"
            return Cause("precision", _LOWER, f"every value of the {side} fits {name}")
    return None


def rounded_operands(context: FaultContext) -> Cause | None:
    """The error looks just like rounding, but is that of a coarser format."""
    ref, cand = context.values
    is_forward = context.entry.stage in (Stage.ACTIVATIONS, Stage.LOGITS)
    if not is_forward or is_low(stored_eps(context.ruling.pair)) or ref.size < 256:
        return None
    if context.judgement.alignment.candidate.dumped_at:
        return None  # Any small fault looks so, once the code up to the next dump has mixed it.
    errors, measured = (cand - ref).reshape(-1), context.ruling.measurement
    is_unbiased = abs(errors @ ref.ravel()) < 0.3 * np.linalg.norm(errors) * np.linalg.norm(ref)
    is_even = measured.worst_row < 3 * measured.typical_row
    if not (is_unbiased and is_even) or _is_systematic(ref, cand):
        return None
    for name, bits in _MANTISSA_BITS.items():
        if bits > 3 and 0.08 < context.error / 2.0**-bits < 0.7:
            evidence = f"the error is unbiased and even, and as large as rounding to {name}"
            return Cause("precision", _LOWER, evidence)
    return None


def _is_systematic(ref: Array, cand: Array) -> bool:
    """Whether similar values have similar errors, as under a slightly different function."""
    errors = (cand - ref).reshape(-1)[np.argsort(ref, axis=None)]
    return bool(errors[1:] @ errors[:-1] > 0.2 * (errors @ errors))


def _rounded(values: Array, bits: int) -> Array:
    mantissas, exponents = np.frexp(values)
    rounded: Array = np.ldexp(np.round(mantissas * 2.0 ** (bits + 1)), exponents - bits - 1)
    return rounded
