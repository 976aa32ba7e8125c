"""The error that quantising leaves in a tensor, going by its format and its decoded values.

The stored scales play no part, so wrong ones cannot widen the allowance.
"""

import math
from dataclasses import dataclass

import numpy as np

from tracediff.measure.floats import LARGEST_READ
from tracediff.measure.measurement import SMALL_ROW
from tracediff.trace.dtypes import Array, dtype_named
from tracediff.trace.model import Entry
from tracediff.trace.quantized.decoding import Packed
from tracediff.trace.quantized.formats import DECODED, DECODED_BLOCK
from tracediff.trace.quantized.packing import Shape
from tracediff.trace.sketch import sketch_of

_OF_A_STEP = 0.25
"""The relative error of rounding to a float type, in units of its eps."""


@dataclass(frozen=True)
class ImpliedError:
    """Relative errors, of the typical row and of the worst."""

    typical: float
    worst: float


def implied_error(entry: Entry, *, by_column: bool = False) -> ImpliedError | None:
    """None unless it is quantised, and has its values. A transposed matrix's rows are columns."""
    data = entry.data
    if isinstance(data, Packed):
        form, block = data.packing.format, data.packing.block
        if form.is_float:
            error = _OF_A_STEP * dtype_named(form.element).eps
            return ImpliedError(error, error)
        bits, holds_zero = _bits_in_use(data), form.offset == "zero_points"
    elif entry.dtype in DECODED and data and not sketch_of(entry):
        block = (*[1] * (len(entry.shape) - 1), DECODED_BLOCK)
        bits, holds_zero = DECODED[entry.dtype], True
    else:
        return None
    values, block = (data.bits().T, block[::-1]) if by_column else (data.bits(), block)
    return implied_by_range(values, block, bits, holds_zero=holds_zero)


def _bits_in_use(packed: Packed) -> int:
    """`reduce_range` keeps 8-bit codes to 7 bits, so that sums of them do not overflow on x86."""
    form = packed.packing.format
    if (form.bits, form.offset) != (8, "zero_points"):
        return form.bits
    codes = packed.codes().view(form.element)
    return 7 if int(codes.max()) - int(codes.min()) <= 2**7 else 8


def implied_by_range(values: Array, block: Shape, bits: int, *, holds_zero: bool) -> ImpliedError:
    """For even steps between the ends of each block."""
    highest, lowest = (by_block(pick, values, block) for pick in (np.fmax, np.fmin))
    if holds_zero:  # Its range may then be symmetric about zero.
        highest = np.fmax(highest, -lowest)
        lowest = -highest
    steps = (highest - lowest).astype(np.float64) / (2**bits - 1)
    errors = np.sqrt(np.mean(steps**2, axis=-1) / 12)
    for axis, (size, step) in enumerate(zip(values.shape[:-1], block, strict=False)):
        errors = errors.take(np.arange(size) // step, axis)
    rows, stride = values.reshape(-1, values.shape[-1]), -(-values.size // LARGEST_READ)
    sizes = np.sqrt(np.mean(np.square(rows[::stride], dtype=np.float64), axis=1))
    if not (used := sizes > 0).any():
        return ImpliedError(0.0, 0.0)
    floor = SMALL_ROW * np.median(sizes[used])
    relative = errors.reshape(-1)[::stride] / np.maximum(sizes, floor)
    return ImpliedError(math.sqrt(np.mean(relative**2)), float(relative.max()))


def by_block(reduction: np.ufunc, array: Array, block: Shape) -> Array:
    """One value for each block."""
    for axis in reversed(range(array.ndim)):
        if block[axis] > 1:
            array = reduction.reduceat(array, np.arange(0, array.shape[axis], block[axis]), axis)
    return array
