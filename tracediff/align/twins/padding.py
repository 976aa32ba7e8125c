"""Finds the positions that two batches share, though they were padded to different lengths."""

from dataclasses import dataclass

import numpy as np

from tracediff.align.calls.windows import Crop, Window
from tracediff.trace.dtypes import Array, dtype_named
from tracediff.trace.model import Entry
from tracediff.trace.sketch import sketch_of


@dataclass(frozen=True, eq=False)
class Batch:
    """Some rows of a model's main input."""

    entry: Entry | None
    mask: Array | None
    """True at the real tokens of all the rows, if there is padding."""
    rows: Crop

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.entry.shape if self.entry else ()
        return shape if self.rows.is_whole else (self.rows.stop - self.rows.start, *shape[1:])

    @property
    def real(self) -> Array | None:
        return None if self.mask is None else self._rows_of(self.mask)

    @property
    def has_tokens(self) -> bool:
        return self.entry is not None and dtype_named(self.entry.dtype).is_exact

    def is_padding(self, positions: Array) -> bool:
        if (real := self.real) is not None:
            return real.shape == self.shape[:2] and not real[:, positions].any()
        # A causal model needs no mask for padding on the right.
        if self.entry is None or sketch_of(self.entry) or not self.has_tokens:
            return False
        is_tail = positions.size > 1 and positions[-1] == self.shape[1] - 1
        return is_tail and np.unique(self._rows_of(self.entry.read())[:, positions]).size == 1

    def _rows_of(self, values: Array) -> Array:
        return values if self.rows.is_whole else values[self.rows.start : self.rows.stop]


def common_window(ours: Batch, theirs: Batch, *, has_loss: bool) -> Window:
    rows = ours.rows, theirs.rows
    if _differ_in_length(ours.shape, theirs.shape):
        short, long = sorted((ours, theirs), key=lambda batch: batch.shape[1])
        if crop := _place_within(long, short.shape[1], has_loss=has_loss):
            whole = Crop(short.shape[1], 0, short.shape[1])
            real = short.real if long.real is None else long.real[:, crop.start : crop.stop]
            crops = (crop, whole) if long is ours else (whole, crop)
            return Window(*crops, real, drops_padding_only=True, rows=rows)
    return Window(real=theirs.real if ours.real is None else ours.real, rows=rows)


def _differ_in_length(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    return len(a) == len(b) > 1 and a[:1] + a[2:] == b[:1] + b[2:] and a != b


def _place_within(long: Batch, wanted: int, *, has_loss: bool) -> Crop | None:
    """Where the shorter input lies in the longer one, if the rest of that is of no consequence."""
    batch, length = long.shape[:2]
    for start in (0, length - wanted):
        if long.is_padding(np.r_[:start, start + wanted : length]):
            return Crop(length, start, start + wanted, batch)
    # A loss on the next token uses no prediction from the last, so a port need not feed it.
    is_last_target = has_loss and long.has_tokens and length == wanted + 1
    return Crop(length, 0, wanted, batch) if is_last_target else None
