"""Reads several views at the places where every one of them is known."""

from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import assert_never

import numpy as np

from tracediff.measure.gathering import elements_at
from tracediff.measure.layouts import Flip, Layout, Permute, Reshape, Shape, Slice
from tracediff.measure.sketches.pattern import stored_positions
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array
from tracediff.trace.sketch import Sketch, sketch_of


def is_sketched(*views: View) -> bool:
    return Sketch in [type(view.entry.data) for view in views]


def common_sample(views: Sequence[View]) -> tuple[Array, list[Array]]:
    """Flat positions in views of one shape, some of them sketches; and each view's values there."""
    known = {view: _sample_of(view) for view in views if is_sketched(view)}
    positions: Array = reduce(np.intersect1d, (places for places, _ in known.values()))

    def values(view: View) -> Array:
        if view not in known:
            return elements_at(view.elements(), positions)
        places, sample = known[view]
        return np.asarray(sample[np.searchsorted(places, positions)])

    return positions, list(map(values, views))


def known_values(*views: View) -> list[Array]:
    """All the elements of each view, or the same sample of each if any is a sketch."""
    return common_sample(views)[1] if is_sketched(*views) else [view.read() for view in views]


def _sample_of(view: View) -> tuple[Array, Array]:
    sketch = sketch_of(view.entry)
    assert sketch is not None
    positions, chosen = _followed(view.entry.shape, view.layout)
    return positions, sketch.summary.sample[chosen]


@lru_cache(maxsize=4096)
def _followed(shape: Shape, layout: Layout) -> tuple[Array, Array]:
    """Where a layout takes a sample's elements, in order; and which of them those are."""
    positions = stored_positions(int(np.prod(shape)))
    chosen = np.arange(positions.size)
    for step in layout:
        if not isinstance(step, Reshape):
            index = np.array(np.unravel_index(positions, shape))
            match step:
                case Permute(axes):
                    index = index[list(axes)]
                case Flip(axes):
                    for axis in axes:
                        index[axis] = shape[axis] - 1 - index[axis]
                case Slice(axis, start, stop):
                    inside = (start <= index[axis]) & (index[axis] < stop)
                    index, chosen = index[:, inside], chosen[inside]
                    index[axis] -= start
                case _:
                    assert_never(step)
            positions = np.ravel_multi_index(tuple(index), step.result(shape))
        shape = step.result(shape)
    order = np.argsort(positions)
    return positions[order], chosen[order]
