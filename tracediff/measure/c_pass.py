"""The pass in C, for any two of float64, float32, float16 and bfloat16."""

import numpy as np

from tracediff.measure import native
from tracediff.measure.bands import Band
from tracediff.measure.measurement import Closeness
from tracediff.measure.tally import Tally
from tracediff.trace.dtypes import DType

# As csrc/pass.h numbers them.
_TYPES = {"float64": 0, "float32": 1, "float16": 2, "bfloat16": 3}


def add(tally: Tally, band: Band, dtypes: tuple[DType, DType], close: Closeness) -> bool:
    """Add a band to the tally. False, with nothing counted, where NumPy has to do it."""
    type_a, type_b = map(_type_number, dtypes)
    if native.kernel is None or type_a is None or type_b is None:
        return False
    sums = tally.sums_of(band.run)
    sides = band.a.view(np.uint8), type_a, band.b.view(np.uint8), type_b
    bounds = band.pieces.bounds(band.run)
    found = native.kernel.measure(
        *sides, band.keep, bounds, sums.values, close.atol, close.rtol, native.uses_avx2
    )
    if found is None:
        return False
    max_abs, worst, first_unequal_non_finite, counts = found
    sums.mark_unscaled()
    tally.counts.update(counts)
    tally.note_error(max_abs, band.start + worst)
    if first_unequal_non_finite >= 0:
        tally.note_unequal_non_finite(band.start + first_unequal_non_finite)
    return True


def _type_number(dtype: DType) -> int | None:
    # A quantised tensor is read as float32, whatever its type is called.
    return _TYPES.get("float32" if dtype.stored_as == "float32" else dtype.name)
