"""Causes in code that quantises: its scales, its rounding, and the order of its bytes."""

import math
from collections.abc import Iterator

import numpy as np

from tracediff.explain.context import Cause
from tracediff.explain.quantized_context import QuantizedContext, swapped_neighbours
from tracediff.judge.quantized.thresholds import Direction, Ties, direction
from tracediff.text import counted
from tracediff.trace.dtypes import Array, dtype_named
from tracediff.trace.quantized import swizzle
from tracediff.trace.quantized.parts import PartName

NIBBLE_ORDER = "the order of the two codes in a byte"
SWIZZLE = "swizzled scales taken for linear ones, or the reverse"
_NEARLY_ALL = 0.95
_STEPS = {
    Direction.OUTWARDS: "further from zero",
    Direction.INWARDS: "nearer to zero",
    Direction.UP: "up",
    Direction.DOWN: "down",
}
_RULES = {
    Direction.OUTWARDS: "away from zero",
    Direction.INWARDS: "towards zero",
    Direction.UP: "upwards",
    Direction.DOWN: "downwards",
}


def cause_in_quantizer(context: QuantizedContext) -> Cause | None:
    detectors = {
        PartName.GLOBAL_SCALE: (_global_scale,),
        PartName.SCALES: (_swizzled_scales, _scale_rounding, _scale_factor),
        PartName.CODES: (_nibble_order, _ties, _truncation),
    }.get(context.part, ())
    found = (detect(context) for detect in detectors if context.differing.any())
    return next(filter(None, found), None)


def misread_scales(scales: Array) -> Iterator[Array]:
    """A grid of scales as it looks through a swizzle too many or too few."""
    for turned in (False, True) if scales.ndim > 1 else ():
        grid = scales.swapaxes(-1, -2) if turned else scales
        matrix = grid.reshape(-1, grid.shape[-1])
        (rows, columns), padded = matrix.shape, swizzle.padded_shape(*matrix.shape)
        flat = swizzle.swizzled(matrix)
        filled = np.pad(matrix, [(0, padded[0] - rows), (0, padded[1] - columns)])
        for misread in (
            flat.reshape(padded)[:rows, :columns],
            flat[: matrix.size],
            swizzle.unswizzled(filled, rows, columns),
        ):
            yield (
                misread.reshape(grid.shape).swapaxes(-1, -2)
                if turned
                else misread.reshape(grid.shape)
            )


def _global_scale(context: QuantizedContext) -> Cause:
    ref, cand = context.quantized.global_scales
    evidence = f"it is {cand:.6g}, not {ref:.6g}"
    if math.isclose(ref * cand, 1, rel_tol=1e-3):
        return Cause("quantizer_scale", "the reciprocal of the global scale", evidence)
    ratio = f": {cand / ref:.6g} times as large" if ref else ""
    return Cause("quantizer_scale", "another rule for the global scale", evidence + ratio)


def _swizzled_scales(context: QuantizedContext) -> Cause | None:
    ref, cand = context.quantized.scales
    for misread in misread_scales(ref):
        real = context.differing & (misread != 0)  # The padding may hold anything.
        if real.sum() > 2 and np.mean(misread[real] == cand[real]) > _NEARLY_ALL:
            return Cause("swizzle", SWIZZLE, "the same scales, in the order of 128 by 4 tiles")
    return None


def _scale_rounding(context: QuantizedContext) -> Cause | None:
    if (scale_type := context.quantized.packing.format.scale) is None:
        return None
    ref, cand = (side[context.differing] for side in context.quantized.scales)
    ratios = np.maximum(ref, cand) / np.minimum(ref, cand)
    if np.mean(ratios <= 1 + dtype_named(scale_type).eps) < _NEARLY_ALL:
        return None
    way = "lower" if (cand < ref).all() else "higher" if (cand > ref).all() else "away"
    evidence = f"{ref.size:,} of {counted(context.differing.size, 'scale')} are one step {way}"
    is_everywhere = context.differing.mean() > _NEARLY_ALL and way != "away"
    text = (
        "an offset in the scales' exponent" if is_everywhere else "the rounding of the block scales"
    )
    return Cause("scale_rounding", text, evidence)


def _scale_factor(context: QuantizedContext) -> Cause | None:
    ref, cand = (side[context.differing] for side in context.quantized.scales)
    ratios, rounding = cand / ref, dtype_named(context.quantized.packing.scales).eps
    usual = float(np.median(ratios))
    is_even = np.mean(np.abs(ratios / usual - 1) <= 2 * rounding) > _NEARLY_ALL
    if not (is_even and context.differing.mean() > 0.5):
        return None
    return Cause(
        "quantizer_scale",
        "another range for the codes",
        f"the scales are {usual:.4g} times as large",
    )


def _nibble_order(context: QuantizedContext) -> Cause | None:
    ref, cand = context.quantized.codes
    for swapped in swapped_neighbours(ref) if context.quantized.packing.format.bits == 4 else ():
        if np.mean((swapped == cand)[context.differing]) > _NEARLY_ALL:
            return Cause("nibble_order", NIBBLE_ORDER, "the codes agree with each pair swapped")
    return None


def _ties(context: QuantizedContext) -> Cause | None:
    text, count = "the rounding of ties", int(context.differing.sum())
    if context.source is None:
        # To nearest even is the usual rule, so another one moves only codes that were even.
        where = np.nonzero(context.differing)
        are_even = [(side[where] % 2 == 0).all() for side in context.quantized.codes]
        if count > 8 and any(are_even) and (way := direction(context.quantized, where)):
            return Cause(
                "ties", text, f"{count:,} codes, all even on one side, lie one step {_STEPS[way]}"
            )
        return None
    ties = Ties.of(context.quantized, context.source.pair)
    if ties is None or (moved := ties.chosen[0] != ties.chosen[1]).sum() < _NEARLY_ALL * count:
        return None
    given, ref, cand = (values[moved][0] for values in (ties.given, *ties.chosen))
    evidence = f"only exact ties differ: {given:g} becomes {cand:g}, not {ref:g}"
    for side, name in enumerate(("reference", "candidate")):
        if rule := ties.rule(side):
            text = f"the {name} rounds ties {_RULES[rule]}"
    return Cause("ties", text, evidence)


def _truncation(context: QuantizedContext) -> Cause | None:
    if context.differing.mean() < 0.1 or not (
        way := direction(context.quantized, np.nonzero(context.differing))
    ):
        return None
    evidence = f"{context.differing.mean():.0%} of the codes lie one step {_STEPS[way]}"
    return Cause(
        "quantizer_rounding", "a quantiser that does not round to the nearest code", evidence
    )
