"""Follows a sketch's sample through a change of layout."""

from functools import lru_cache
from typing import assert_never

import numpy as np

from tracediff.measure.layouts import Flip, Layout, Permute, Reshape, Shape, Slice
from tracediff.measure.sketches.pattern import stored_positions
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array
from tracediff.trace.sketch import sketch_of


def sample_of(view: View) -> tuple[Array, Array]:
    """The flat positions of a sketched view at which its values are known, and those values."""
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
