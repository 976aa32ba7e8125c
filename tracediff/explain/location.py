"""Says which part of a tensor differs."""

from collections.abc import Iterator

import numpy as np

from tracediff.explain.axes import Axis
from tracediff.explain.context import FaultContext
from tracediff.measure.layouts import Slice
from tracediff.measure.measurement import Estimate
from tracediff.text import counted, listed
from tracediff.trace.dtypes import Array

_FEW_ELEMENTS = 3
_CONTRAST = 3
_WIDEST_BORDER = 3


def locate(context: FaultContext) -> str | None:
    measured = context.ruling.measurement
    if isinstance(measured, Estimate):
        return None if measured.unequal_non_finite else _rows_that_differ(measured, context.allowed)
    if measured.unequal_non_finite:
        return f"the first NaN or infinity is at {_worst_place(context)}"
    if measured.elements < 2 or not context.error:
        return None
    ref, cand = context.values
    errors = np.abs(cand - ref)
    large = int(np.count_nonzero(errors > errors.max() / 100))
    worst = f"the worst is at {_worst_place(context)}"
    if large <= _FEW_ELEMENTS and errors.size > 4 * large:
        return f"{counted(large, 'element')} of {measured.elements:,}; {worst}"
    if width := border_width(context):
        return f"only the border of the image, {counted(width, 'cell')} wide"
    return "; ".join(_along_axes(context)) or f"all over the tensor; {worst}"


def _worst_place(context: FaultContext) -> list[int]:
    """Its index in the reference's tensor, if only a part of that was compared."""
    place = list(context.ruling.measurement.worst_index or ())
    cuts = [step for step in context.ruling.pair.reference.layout if isinstance(step, Slice)]
    for cut in cuts if place and cuts == list(context.ruling.pair.reference.layout) else ():
        place[cut.axis] += cut.start
    return place


def differing(context: FaultContext, axis: Axis) -> Array | None:
    """Which indices along an axis differ. None if the tensor has no such axis."""
    return _differing(context, context.axes.index(axis)) if axis in context.axes else None


def border_width(context: FaultContext) -> int | None:
    """The width of the image's border, if everything inside it agrees."""
    if Axis.HEIGHT not in context.axes:
        return None
    axes = context.axes.index(Axis.HEIGHT), context.axes.index(Axis.WIDTH)
    ref, cand = (np.moveaxis(side, axes, (0, 1)) for side in context.values)
    errors = np.linalg.norm((cand - ref).reshape(*ref.shape[:2], -1), axis=2)
    size = np.sqrt(np.mean(ref**2) * ref[0, 0].size)
    for width in range(1, _WIDEST_BORDER + 1):
        inner = errors[width:-width, width:-width]
        if inner.size and inner.max() <= min(context.allowed * size, errors.max() / _CONTRAST):
            return width
    return None


def _rows_that_differ(measured: Estimate, allowed: float) -> str | None:
    """A sketch tells only its groups of rows apart."""
    errors = measured.rows.errors / np.maximum(measured.rows.sizes, 1e-300)
    bad = errors > min(allowed / 2, errors.max() / _CONTRAST)
    if bad.all() or not bad.any() or np.median(errors[bad]) < _CONTRAST**2 * errors[~bad].max():
        return None
    starts = np.array(measured.group_bounds)
    return f"only within rows {listed(_runs(bad, starts))} (of {measured.row_count:,})"


def _differing(context: FaultContext, axis: int) -> Array:
    ref, cand = (
        np.moveaxis(side, axis, 0).reshape(side.shape[axis], -1) for side in context.values
    )
    sizes = np.maximum(np.linalg.norm(ref, axis=1), np.linalg.norm(cand, axis=1))
    errors = np.linalg.norm(cand - ref, axis=1) / np.maximum(sizes, np.median(sizes) / 4 + 1e-300)
    limit = min(context.allowed / 2, errors.max() / _CONTRAST)
    bad: Array = errors > limit
    # With no clear step between the two groups, the error is everywhere and only varies.
    is_clear = bad.all() or np.median(errors[bad]) >= _CONTRAST * errors[~bad].max()
    return bad if is_clear else np.ones_like(bad)


def _along_axes(context: FaultContext) -> Iterator[str]:
    for number, axis in enumerate(context.axes):
        bad = _differing(context, number)
        real = (
            np.moveaxis(context.values[0] != context.values[1], number, 0)
            .reshape(bad.size, -1)
            .any(1)
        )
        name = f"axis {number}, index" if axis is Axis.OTHER else str(axis)
        first = int(bad.argmax())
        if bad.all() or not real.any():
            continue
        if axis is Axis.POSITION and first and bad[first:].mean() > 0.7:
            agreeing = "position 0 agrees" if first == 1 else f"positions 0 to {first - 1} agree"
            later = "every later position differs" if bad[first:].all() else "later ones differ"
            yield f"{agreeing}; {later}"
        elif axis is Axis.POSITION and bad[:-1].mean() > 0.7 and not bad[-1]:
            yield "the last position agrees; earlier ones differ"
        elif bad.mean() <= 0.5 or len(_runs(bad)) == 1:
            yield f"only {name} {listed(_runs(bad))} (of {bad.size:,})"


def _runs(bad: Array, starts: Array | None = None) -> list[str]:
    edges = np.flatnonzero(np.diff(bad, prepend=False, append=False)).reshape(-1, 2)
    edges = edges if starts is None else starts[edges]
    return [str(start) if stop == start + 1 else f"{start} to {stop - 1}" for start, stop in edges]
