"""Parts of fused and stacked tensors."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracediff.align.layouts.arrangements import divisors
from tracediff.align.sampling import SAME_WEIGHT, Sampler, as_plain_floats
from tracediff.measure.layouts import Layout, Reshape, Shape, Slice
from tracediff.measure.view import View

_MOST_LAYERS = 512
_MOST_UNITS = 18
"""As in 16 query heads for each key head and value head."""
_NARROWEST_HEAD = 4


@dataclass(frozen=True)
class Cut:
    """From each of `groups` equal stretches of an axis, the elements from `start` to `stop`.

    Several groups are the heads of a projection that interleaves its parts.
    """

    length: int
    start: int
    stop: int
    groups: int = 1

    @property
    def is_layer(self) -> bool:
        """Whether this picks one of a stack of layers or experts."""
        return self.groups == 1 and self.stop == self.start + 1

    def layout(self, shape: Shape, axis: int) -> Layout:
        if self.groups == 1:
            return (Slice(axis, self.start, self.stop),)
        before, after = shape[:axis], shape[axis + 1 :]
        return (
            Reshape((*before, self.groups, self.length // self.groups, *after)),
            Slice(axis + 1, self.start, self.stop),
            Reshape((*before, self.groups * (self.stop - self.start), *after)),
        )


def cuts_in(view: View) -> list[Cut]:
    """The cuts that a view's layout makes, whether it was inferred or written by hand."""
    cuts, shape, unsplit = [], view.entry.shape, view.entry.shape
    for step in view.layout:
        if isinstance(step, Slice):
            axis = step.axis % len(shape)
            groups = shape[axis - 1] if axis and len(shape) > len(unsplit) else 1
            cuts.append(Cut(groups * shape[axis], step.start, step.stop, groups))
        unsplit, shape = shape, step.result(shape)
    return cuts


def cut_like(view: View, cuts: Sequence[Cut]) -> Iterator[View]:
    """Every way to make the same cuts in another tensor, such as a bias or an output."""
    if not cuts:
        yield view
        return
    cut, *rest = cuts
    axes = [axis for axis, length in enumerate(view.shape) if length == cut.length]
    for axis in axes if cut.is_layer else reversed(axes):
        yield from cut_like(view.then(*cut.layout(view.shape, axis)), rest)


def places_of(sampler: Sampler, part: View, whole: View) -> Iterator[View]:
    """The pieces of `whole` that begin and end with the same elements as `part`."""
    if whole.is_sampled:
        yield from _usual_places(part, whole)
        return
    array = sampler.array(whole.entry)
    yield from _places_along_axes(sampler, part, whole, array)
    could_be_stack = array.ndim > 1 and len(array) <= _MOST_LAYERS
    size = whole.size // len(array) if could_be_stack else 0
    if size > part.size and any(part.size * length % size == 0 for length in whole.shape[1:]):
        for index in _layers_holding(array, sampler.sample(part)[0]):
            layer = whole.then(Slice(0, index, index + 1))
            yield from _places_along_axes(sampler, part, layer, array[index : index + 1])


def _layers_holding(stack: np.ndarray, first: float) -> list[int]:
    """A part starts on one of the edges that meet at its layer's first element."""
    corner: tuple[Any, ...] = (slice(None), slice(None), *[0] * (stack.ndim - 2))
    edges = (np.moveaxis(stack, axis, 1)[corner] for axis in range(1, stack.ndim))
    holds = np.any([_is_near(edge, first).any(axis=1) for edge in edges], axis=0)
    return list(map(int, np.flatnonzero(holds)))


def _usual_places(part: View, whole: View) -> Iterator[View]:
    """The places where parts are commonly put, for a tensor that is too little known to search."""
    for axis, length in enumerate(whole.shape):
        width, remainder = divmod(part.size * length, whole.size)
        unit = math.gcd(width, length)
        if remainder or length // unit > (_MOST_LAYERS if width == 1 else _MOST_UNITS):
            continue
        for groups in divisors(unit):
            span, period = width // groups, length // groups
            if groups == 1 or span >= _NARROWEST_HEAD:
                cuts = (Cut(length, n, n + span, groups) for n in range(0, period, unit // groups))
                yield from (
                    whole.then(*c.layout(whole.shape, axis)) for c in cuts if c.stop <= period
                )


def _places_along_axes(
    sampler: Sampler, part: View, whole: View, array: np.ndarray
) -> Iterator[View]:
    first, last = sampler.sample(part)[[0, -1]]
    for axis, length in enumerate(whole.shape):
        width, remainder = divmod(part.size * length, whole.size)
        if remainder:
            continue
        lines = np.moveaxis(array, axis, -1)
        starts = np.flatnonzero(_is_near(lines[(0,) * (array.ndim - 1)], first))
        if not starts.size:
            continue
        is_end = _is_near(lines[(-1,) * (array.ndim - 1)], last)
        for groups in divisors(math.gcd(width, length)):
            span, period = width // groups, length // groups
            fitting = starts[starts + span <= period]
            for start in fitting[is_end[length - period + fitting + span - 1]].tolist():
                yield whole.then(
                    *Cut(length, start, start + span, groups).layout(whole.shape, axis)
                )


def _is_near(values: np.ndarray, value: float) -> np.ndarray:
    near: np.ndarray = np.abs(as_plain_floats(values) - value) <= SAME_WEIGHT * abs(value)
    return near
