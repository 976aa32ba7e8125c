"""Causes in code that decodes a quantised tensor, or that declares how it is laid out."""

from collections.abc import Iterator

import numpy as np

from tracediff.explain.context import Cause, FaultContext, relative_error
from tracediff.explain.detectors.quantizers import NIBBLE_ORDER, SWIZZLE, misread_scales
from tracediff.explain.quantized_context import swapped_neighbours
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array
from tracediff.trace.quantized.decoding import Packed


def misread_bytes(context: FaultContext) -> Cause | None:
    """The result is a quantised operand, or its product with another, decoded wrongly."""
    ref = context.values[0]
    for view in _quantized_views(context):
        packed = view.entry.data
        assert isinstance(packed, Packed)
        right = packed.bits()
        for cause, wrong in _misreadings(packed):
            if view is context.ruling.pair.candidate:  # Here the bytes themselves are out of order.
                if wrong.shape == ref.shape and relative_error(ref, wrong) <= context.allowed:
                    return cause
            elif any(
                context.is_explained_by(ref + gap) for gap in _effects(context, wrong - right)
            ):
                return cause
    return None


def _quantized_views(context: FaultContext) -> Iterator[View]:
    module = context.entry.root, context.entry.path
    weights = (
        pair.reference
        for pair in context.judgement.alignment.weights
        if (pair.reference.entry.root, pair.reference.entry.path.rpartition(".")[0]) == module
    )
    operands = (ruling.pair.reference for ruling in context.operands())
    views = (context.ruling.pair.candidate, *operands, *weights)
    return (view for view in views if isinstance(view.entry.data, Packed) and view.size <= 1 << 22)


def _misreadings(packed: Packed) -> Iterator[tuple[Cause, Array]]:
    values, packing = packed.bits(), packed.packing
    for swapped in swapped_neighbours(values) if packing.format.bits == 4 else ():
        yield (
            Cause("nibble_order", NIBBLE_ORDER, "the results agree with each pair swapped"),
            swapped,
        )
    scales = packed.scales().astype(np.float32)
    for misread in misread_scales(scales) if packing.format.scale else ():
        factors = np.nan_to_num(misread / scales, posinf=0)
        for axis, (size, step) in enumerate(zip(packing.shape, packing.block, strict=True)):
            factors = factors.take(np.arange(size) // step, axis)
        evidence = "the results agree with the scales in the order of 128 by 4 tiles"
        yield Cause("swizzle", SWIZZLE, evidence), values * factors


def _effects(context: FaultContext, change: Array) -> Iterator[Array]:
    """What a change in an operand does to a result that is that operand, or a product with it."""
    shape = context.values[0].shape
    if change.shape == shape:
        yield change
    for operand in context.operands() if change.ndim == 2 else ():
        given = operand.pair.reference
        for matrix in (change.T, change):
            if (
                given.shape[-1:] == matrix.shape[:1]
                and (*given.shape[:-1], matrix.shape[1]) == shape
            ):
                yield given.read().astype(np.float32) @ matrix
