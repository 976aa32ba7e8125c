"""The absolute difference of two blocks, exact for integers and safe at any magnitude."""

import math
import sys

import numpy as np

from tracediff.trace.dtypes import Array, DType


def widened(block: Array, dtype: DType) -> Array:
    if dtype.kind == "complex":
        return block.astype(np.complex128)
    if dtype.kind == "float" and block.itemsize < 4:
        block = block.astype(np.float32)  # ml_dtypes converts to this type much faster.
    return block.astype(np.float64)


def integer_differences(reference: Array, candidate: Array) -> Array:
    """|candidate - reference|, with no wrap-around and no rounding."""
    if np.uint64 in (reference.dtype, candidate.dtype):
        if reference.dtype.kind == "i" or candidate.dtype.kind == "i":
            exact: Array = np.abs(reference.astype(object) - candidate.astype(object))
            return exact
        wide: type = np.uint64
    else:
        wide = np.int64
    a: Array = reference.astype(wide)
    b: Array = candidate.astype(wide)
    differences: Array = np.maximum(a, b).view(np.uint64) - np.minimum(a, b).view(np.uint64)
    return differences


def float_differences(reference: Array, candidate: Array) -> Array:
    """|candidate - reference| of finite values. One too large for a float is the largest float."""
    differences: Array = np.abs(candidate - reference)
    return np.minimum(differences, sys.float_info.max, out=differences)


def lost_in_conversion(integers: Array, floats: Array) -> Array:
    """How far each integer is from the float that it was converted to."""
    lost = np.zeros(floats.shape)
    for index in np.flatnonzero(np.abs(floats) >= 2**53):
        lost[index] = abs(int(integers[index]) - int(floats[index].real))
    return lost


def safe_scale(values: Array) -> float:
    """A power of two that brings the largest value near 1, so squares neither overflow nor hide."""
    largest = min(float(np.abs(values).max()), sys.float_info.max)
    return math.ldexp(1.0, max(math.frexp(largest)[1] - 1, -1022)) if largest else 1.0
