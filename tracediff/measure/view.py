"""A recorded tensor as seen through a change of layout."""

import math

from tracediff.frozen import Frozen
from tracediff.measure.gathering import gathered
from tracediff.measure.layouts import Layout, Shape, Step, arrange, shape_after
from tracediff.trace.dtypes import Array, DType, as_values, dtype_named
from tracediff.trace.model import Entry
from tracediff.trace.sketch import Sketch


class View(Frozen, frozen=True):
    """An entry, and the steps that bring it into the layout of its partner."""

    entry: Entry
    layout: Layout = ()

    @property
    def shape(self) -> Shape:
        entry = self.entry
        if entry.data is None:
            return ()
        return shape_after(self.layout, entry.shape) if self.layout else entry.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> DType:
        return dtype_named(self.entry.dtype)

    @property
    def is_sampled(self) -> bool:
        """Whether only a sample of its elements is known. `measure.values` reads such a view."""
        return type(self.entry.data) is Sketch

    @property
    def is_condensed(self) -> bool:
        """Whether each row is a few sums of the program's row, rounded once more to its type."""
        return self.entry.fingerprint_of is not None

    @property
    def original_shape(self) -> Shape:
        """The shape that the program's tensor had, however little of it was stored."""
        return self.entry.fingerprint_of or self.entry.shape

    def then(self, *steps: Step) -> "View":
        return View(self.entry, (*self.layout, *steps)) if steps else self

    def elements(self) -> Array:
        """The values as `arrange` gives them: not yet read, and not checked for damage."""
        assert self.entry.data is not None
        values = as_values(self.entry.data.bits(), self.entry.dtype)
        return arrange(values, self.layout) if self.layout else values

    def read(self) -> Array:
        (values,) = gathered(self.elements(), [(0, self.size)])
        return values.reshape(self.shape)
