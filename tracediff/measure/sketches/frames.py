"""A projection cannot be rearranged or cut, so the other side is brought into its frame."""

from typing import assert_never

import numpy as np

from tracediff.measure.layouts import Flip, Layout, Permute, Reshape, Slice, arrange
from tracediff.measure.sketches.projecting import project
from tracediff.measure.sketches.summarising import scale_for
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array
from tracediff.trace.sketch import Projection, Sketch, sketch_of


def projections(reference: View, candidate: View) -> tuple[Sketch, Projection, Projection]:
    """The sketch that gives the frame, and both sides' projections in it."""
    leader = reference if sketch_of(reference.entry) else candidate
    sketch = sketch_of(leader.entry)
    assert sketch is not None
    summary = sketch.summary

    def projected(view: View) -> Projection:
        if own := sketch_of(view.entry):
            return own.summary.projection
        if _content(view) == _content(leader):
            return summary.projection
        framed = view.then(*_inverse(leader))
        scale = summary.projection.scale
        if not summary.projection.norms.any():  # Zeros have no scale to go by.
            scale = scale_for(framed, sketch.form, summary.keep)
        return project(framed, sketch.form, summary.keep, scale)

    return sketch, projected(reference), projected(candidate)


def kept_in(view: View) -> Array | None:
    """In a view's shape, false where its sketch left padding out."""
    sketch = sketch_of(view.entry)
    if sketch is None or (keep := sketch.summary.keep) is None:
        return None
    return arrange(np.broadcast_to(keep, view.entry.shape), view.layout).reshape(view.shape)


def _content(view: View) -> object:
    entry = view.entry
    return entry.checksum or entry, entry.dtype, entry.packing, element_order(view)


def element_order(view: View) -> object:
    """Equal for two views that take their entries' elements in the same order."""
    is_kept = all(isinstance(step, Reshape) for step in view.layout)
    return None if is_kept else (view.entry.shape, view.layout)


def _inverse(view: View) -> Layout:
    """The steps that lead from a view of a whole entry back to the entry."""
    steps: Layout = ()
    shape = view.entry.shape
    for step in view.layout:
        match step:
            case Permute(axes):
                steps = Permute(tuple(np.argsort(axes).tolist())), *steps
            case Flip():
                steps = step, *steps
            case Reshape() | Slice():
                steps = Reshape(shape), *steps
            case _:
                assert_never(step)
        shape = step.result(shape)
    return steps
