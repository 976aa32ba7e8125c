"""The stretch of a sequence or batch that two calls have in common."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product

from tracediff.measure.layouts import Reshape, Slice
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array


@dataclass(frozen=True)
class Crop:
    """Of the `length` positions that a call covers, those from `start` to `stop`."""

    length: int
    start: int
    stop: int
    batch: int = 1

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.length

    def views(self, view: View) -> Iterator[View]:
        """Each way to crop a tensor, as its shape may not say which axis is the sequence."""
        if self.is_whole:
            yield view
            return
        axes = [axis for axis, length in enumerate(view.shape) if length == self.length]
        for axis in axes:
            yield view.then(Slice(axis, self.start, self.stop))
        if len(axes) > 1:
            yield view.then(*(Slice(axis, self.start, self.stop) for axis in axes[-2:]))
        if self.batch > 1 and view.shape[:1] == (self.batch * self.length,):
            split = Reshape((self.batch, self.length, *view.shape[1:]))
            yield view.then(split, Slice(1, self.start, self.stop))

    def rows_of(self, view: View, time: "Crop") -> Iterator[View]:
        """The same for a batch, whose axis is the first or comes after that of time."""
        if self.is_whole:
            yield view
            return
        axes = [axis for axis, length in enumerate(view.shape[:2]) if length == self.length]
        yield from (view.then(Slice(axis, self.start, self.stop)) for axis in axes)
        if len(axes) == 1 and time.length == self.length:
            yield view  # That axis may be of time, in a tensor that all rows share.

    def last_views(self, view: View) -> Iterator[View]:
        """The same for the last position, which is all that some models compute logits for."""
        if self.length > 1 and self.length in view.shape:
            yield from Crop(self.length, self.stop - 1, self.stop).views(view)
        elif len(view.shape) == 3 and self.length - self.stop < view.shape[1] < self.length:
            last = self.stop - self.length + view.shape[1]  # It has only the last few.
            yield view.then(Slice(1, last - 1, last)) if view.shape[1] > 1 else view
        elif self.stop == self.length:
            yield view


WHOLE = Crop(1, 0, 1)


@dataclass(frozen=True, eq=False)
class Window:
    """The rows and positions of two calls that are compared with each other."""

    reference: Crop = WHOLE
    candidate: Crop = WHOLE
    real: Array | None = field(default=None, repr=False)
    """True at the real tokens within the window, if there is padding."""
    drops_padding_only: bool = False
    follows_tokens: bool = False
    is_packed: bool = False
    """Whether a side's row holds several documents."""
    rows: tuple[Crop, Crop] = (WHOLE, WHOLE)
    """The part of each side's batch, where the two split it differently."""

    @property
    def is_whole(self) -> bool:
        return all(crop.is_whole for crop in (self.reference, self.candidate, *self.rows))

    def options(self, reference: View, candidate: View) -> Iterator[list[tuple[View, View]]]:
        """Ways to crop two tensors, in groups: a later group is for when no earlier one fits."""
        ref, cand = self.reference, self.candidate
        rows = self.rows[0].rows_of(reference, ref), self.rows[1].rows_of(candidate, cand)
        batches = list(product(*rows))
        yield [both for a, b in batches for both in product(ref.views(a), cand.views(b))]
        if self.drops_padding_only:
            yield batches  # Pooled results have no sequence axis.
        elif self.follows_tokens:
            yield [x for a, b in batches for x in product(ref.last_views(a), cand.last_views(b))]
