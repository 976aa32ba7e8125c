"""Makes the sketch of one tensor."""

import math
import sys
from dataclasses import astuple, replace

import numpy as np

from tracediff.measure.differences import plain
from tracediff.measure.fill_values import fills_in
from tracediff.measure.gathering import elements_at
from tracediff.measure.quantization_error import implied_error
from tracediff.measure.sketches.pattern import stored_positions
from tracediff.measure.sketches.projecting import FILL_LIMIT, blocks, project
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array
from tracediff.trace.model import Entry
from tracediff.trace.sketch import Form, SketchFigures, Statistics
from tracediff.trace.stages import FORWARD


def summarise(entry: Entry, keep: Array | None) -> tuple[Form, SketchFigures]:
    """`keep` is false at padded positions, and has as many axes as the tensor."""
    view = View(entry)
    form = Form.of(entry.dtype, entry.shape, {"mask": None if keep is None else keep.shape})
    with np.errstate(all="ignore"):
        form = replace(form, has_fills=_has_fills(view, form, keep))
        figures, largest = _survey(view, form, keep)
        sample = plain(elements_at(view.elements(), stored_positions(entry.size)), view.dtype).real
    if implied := implied_error(entry):
        figures += [float(np.nan_to_num(x)) for x in astuple(implied)]
    projection = project(view, form, keep, _power_of_two(largest))
    return form, SketchFigures(Statistics(*figures), projection, sample, keep)


def scale_for(view: View, form: Form, keep: Array | None) -> float:
    """The unit in which a tensor's squares neither overflow nor vanish."""
    return _power_of_two(_survey(view, form, keep)[1])


def _power_of_two(largest: float) -> float:
    return max(math.ldexp(0.5, math.frexp(largest)[1]), sys.float_info.min)


def _has_fills(view: View, form: Form, keep: Array | None) -> bool:
    """Only if no other value comes near them, so that rounding cannot make one a fill."""
    if view.entry.stage not in FORWARD or view.dtype.kind != "float":
        return False
    count = 0
    for block in blocks(view, form, keep):
        values = block.kept(block.values)
        low = values[values < FILL_LIMIT / 2]
        if low.size and ((fills := fills_in(low)) is None or not fills.all()):
            return False
        count += low.size
    return 0 < count < form.size


def _survey(view: View, form: Form, keep: Array | None) -> tuple[list[float], float]:
    """The lowest, the highest and the mean; and the largest size of a real or imaginary part."""
    lowest, highest, largest, share, count = math.inf, -math.inf, 0.0, 0.0, 0
    for block in blocks(view, form, keep):
        values = block.kept(block.values)[~block.kept(block.special(form))]
        if values.size:
            lowest = min(lowest, float(values.real.min()))
            highest = max(highest, float(values.real.max()))
            share += float(np.divide(values.real, form.size, dtype=np.float64).sum())
            count += values.size
            if values.dtype.kind == "c":
                largest = max(largest, float(np.abs(values.imag).max()))
    if not count:
        return [0.0, 0.0, 0.0], 0.0
    mean = min(max(share * (form.size / count), lowest), highest)
    return [lowest, highest, mean], max(largest, -lowest, highest)
