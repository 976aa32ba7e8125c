"""How two blocks differ, element by element: exact for integers and safe at any magnitude."""

import numpy as np

from tracediff.trace.dtypes import Array, DType

# Any 64-bit integer that is a multiple of this is exactly a float64.
_EXACT_STEP = 1 << 11


def plain(block: Array, dtype: DType) -> Array:
    """The same values in a type that NumPy itself computes with quickly."""
    if dtype.name == "bfloat16":  # The upper half of a float32; a shift is faster than the cast.
        bits = block.view(np.uint16).astype(np.uint32)
        bits <<= 16
        return bits.view(np.float32)
    if dtype.kind == "float" and block.itemsize < 4:
        return block.astype(np.float32)
    if dtype.kind == "integer" and dtype.stored_as != dtype.name:
        return block.astype(np.int8)
    return block


def count_unequal_bits(a: Array, b: Array, keep: Array | None) -> int:
    words = f"u{min(a.itemsize, 8)}"
    unequal = np.ascontiguousarray(a).view(words) != np.ascontiguousarray(b).view(words)
    if a.itemsize > 8:
        unequal = unequal.reshape(*a.shape, -1).any(axis=-1)
    return int(np.count_nonzero(unequal if keep is None else unequal & keep))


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


def mixed_differences(integers: Array, floats: Array, out: Array) -> Array:
    """|integers - floats|, taking each integer in two parts that a float holds exactly."""
    wide = integers if integers.itemsize == 8 else integers.astype(np.int64)
    low = np.fmod(wide, _EXACT_STEP)
    np.abs((wide - low) - floats + low, out=out)
    return out


def float_differences(reference: Array, candidate: Array, out: Array) -> Array:
    is_real = reference.dtype == candidate.dtype == out.dtype
    np.abs(np.subtract(candidate, reference, out=out if is_real else None), out=out)
    return out
