"""Reads what is known of a value, however it is stored.

A trace holds a tensor whole or as a summary: a sketch in an archive, or a fingerprint in a brief
step. The aligner and the judge reach both kinds only through `View` and this module.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property, reduce

import numpy as np

from tracediff.measure.floats import finite_floats
from tracediff.measure.gathering import elements_at, in_blocks
from tracediff.measure.layouts import Shape
from tracediff.measure.sketches.frames import element_order, kept_in, projections
from tracediff.measure.sketches.samples import sample_of
from tracediff.measure.view import View
from tracediff.trace import fingerprints
from tracediff.trace.dtypes import Array, HostTensor, dtype_named
from tracediff.trace.model import Entry
from tracediff.trace.sketch import Sketch, SketchedError, sketch_of

_BLOCK = 1 << 15


def is_sampled(*views: View) -> bool:
    """Whether any of the views has only a sample of its elements."""
    return any(view.is_sampled for view in views)


def common_sample(views: Sequence[View]) -> tuple[Array, list[Array]]:
    """Flat positions in views of one shape, some of them sampled; and each view's values there."""
    known = {view: sample_of(view) for view in views if view.is_sampled}
    positions: Array = reduce(np.intersect1d, (places for places, _ in known.values()))

    def values(view: View) -> Array:
        if view not in known:
            return elements_at(view.elements(), positions)
        places, sample = known[view]
        return np.asarray(sample[np.searchsorted(places, positions)])

    return positions, list(map(values, views))


def known_values(*views: View) -> list[Array]:
    """Each view's elements, at all the places where every view is known."""
    return common_sample(views)[1] if is_sampled(*views) else [view.read() for view in views]


def some_values(positions: Array, *views: View) -> list[Array]:
    """Each view's elements at these flat positions or, if those are unknown, at some others."""
    if is_sampled(*views):
        return common_sample(views)[1]
    return [elements_at(view.elements(), positions) for view in views]


def known_blocks(*views: View) -> Iterator[list[Array]]:
    """`known_values` as finite floats, a block at a time. A complex number becomes two."""
    if is_sampled(*views):
        yield list(map(finite_floats, known_values(*views)))
        return
    for blocks in zip(*(in_blocks(view.elements(), _BLOCK) for view in views), strict=True):
        if any(map(np.iscomplexobj, blocks)):
            blocks = tuple(np.ascontiguousarray(x, np.complex128).view(np.float64) for x in blocks)
        yield list(map(finite_floats, blocks))


@dataclass(frozen=True)
class Change:
    """The root mean square of after minus before: on each side, and of their difference."""

    reference_size: float
    candidate_size: float
    error_size: float
    largest: float
    """The largest change that is known in one element of the reference."""

    @property
    def size(self) -> float:
        return max(self.reference_size, self.candidate_size)

    @property
    def relative_error(self) -> float:
        return self.error_size and self.error_size / self.size


def change_between(before: tuple[View, View], after: tuple[View, View]) -> Change:
    """How a tensor changed. Each argument holds the reference's view and the candidate's."""
    squares, largest = np.zeros(3), 0.0
    for a0, b0, a1, b1 in known_blocks(*before, *after):
        largest = max(largest, float(np.abs(a1 - a0).max(initial=0)))
        squares += _squares_of_change(a0, b0, a1, b1)
    if is_sampled(*before) and is_sampled(*after):
        # Projections are linear, so their differences are the projections of the changes.
        for views in (before, after):
            refuse_obstacle(*views)
        sides = (side for views in (before, after) for side in projections(*views)[1:])
        squares = _squares_of_change(*(side.sums * side.scale for side in sides))
    reference, candidate, error = np.sqrt(squares / max(after[0].size, 1)).tolist()
    return Change(reference, candidate, error, largest)


def _squares_of_change(a0: Array, b0: Array, a1: Array, b1: Array) -> Array:
    return np.array([np.square(x).sum() for x in (a1 - a0, b1 - b0, (b1 - b0) - (a1 - a0))])


def stored_format_error(entry: Entry) -> tuple[float, float] | None:
    """The typical and the worst row's error of a quantised format, if a summary recorded them."""
    if (sketch := sketch_of(entry)) is None:
        return None
    statistics = sketch.summary.statistics
    return statistics.typical_format_error, statistics.worst_format_error


class Obstacle(StrEnum):
    """Why only full tensors could compare a pair."""

    PART = "fused parts or crops of a sketched tensor"
    MASK = "masked positions that the sketch mixes with the rest"
    LAYOUT = "two sketches in different layouts"


def obstacle(reference: View, candidate: View, keep: Array | None = None) -> Obstacle | None:
    """Of two views of one shape. None if they can be measured, or their error estimated."""
    found = [(view, sketch) for view in (reference, candidate) if (sketch := sketch_of(view.entry))]
    if any(view.size != view.entry.size for view, _ in found):
        return Obstacle.PART
    if len(found) == 2:
        ref, cand = (sketch for _, sketch in found)
        if (
            element_order(reference) != element_order(candidate)
            or ref.form.bounds != cand.form.bounds
        ):
            return Obstacle.LAYOUT
        if not _is_same_mask(ref, cand):
            return Obstacle.MASK
    is_mixed = keep is not None and any(_mixes(view, sketch, keep) for view, sketch in found)
    return Obstacle.MASK if is_mixed else None


def refuse_obstacle(reference: View, candidate: View, keep: Array | None = None) -> None:
    """Raise SketchedError if only full tensors could compare the two."""
    if reason := obstacle(reference, candidate, keep):
        raise SketchedError(f"{reference.entry.name!r} needs full tensors: {reason}.")


def _mixes(view: View, sketch: Sketch, keep: Array) -> bool:
    """Whether some position that is to be left out went into the projection."""
    hidden, own = ~np.asarray(keep, bool), sketch.summary.keep
    if own is None:
        return bool(hidden.any())
    return bool((hidden & (kept_in(view) if view.layout else own)).any())


def _is_same_mask(ref: Sketch, cand: Sketch) -> bool:
    a, b = ref.summary.keep, cand.summary.keep
    return a is b if a is None or b is None else np.array_equal(a.squeeze(), b.squeeze())


def in_like_summaries(
    references: Sequence[Entry], candidates: Sequence[Entry]
) -> dict[Entry, Entry]:
    """Replacements that let the tensors of two runs be paired, where some are fingerprints.

    A fingerprint's possible partners become fingerprints too. If they have another layout, both
    become moments. A sketch needs none of this: its partner is projected when it is measured.
    """
    sides = [[entry for entry in side if _row(entry)] for side in (references, candidates)]
    entries, rows = [*sides[0], *sides[1]], [set(map(_row, side)) for side in sides]
    printed = [entry for entry in entries if entry.fingerprint_of]
    shared = {_row(entry) for entry in printed if not _is_square(entry)} & rows[0] & rows[1]
    sizes = {_sample_size(entry) for entry in printed if _row(entry) not in shared}
    replaced = {}
    for entry in (entry for entry in entries if not sketch_of(entry)):
        if _row(entry) in shared and not _is_square(entry):
            if not entry.fingerprint_of:
                replaced[entry] = _condensed(entry, as_moments=False)
        elif _sample_size(entry) in sizes:
            replaced[entry] = _condensed(entry, as_moments=True)
    return replaced


def _row(entry: Entry) -> Shape | None:
    return fingerprints.row_shape(entry.dtype, View(entry).original_shape)


def _sample_size(entry: Entry) -> int:
    return math.prod(View(entry).original_shape[1:])


def _is_square(entry: Entry) -> bool:
    """Whether its shape would be the same with the channels last."""
    shape = View(entry).original_shape
    return len(shape) > 2 and shape[1] == shape[-1]


def _condensed(entry: Entry, *, as_moments: bool) -> Entry:
    whole, row = View(entry).original_shape, _row(entry) or ()
    is_float = dtype_named(entry.dtype).stored_as not in ("uint8", "float32")
    is_float &= not dtype_named(entry.dtype).is_exact
    dtype = entry.dtype if is_float else "float32"
    return entry.replace(
        dtype=dtype,
        shape=(whole[0], 2) if as_moments else (*whole[: -len(row)], fingerprints.WIDTH),
        fingerprint_of=whole,
        packing=None,
        checksum=f"{entry.checksum}:{'moments' if as_moments else 'fingerprint'}",
        data=_Condensed(entry, row, as_moments),
    )


@dataclass(frozen=True, eq=False)
class _Condensed:
    """The fingerprint or the moments of another entry, worked out when first read."""

    source: Entry
    row: Shape
    as_moments: bool

    def bits(self) -> Array:
        return self._bits

    def verify(self) -> None:
        assert self.source.data is not None
        self.source.data.verify()

    @cached_property
    def _bits(self) -> Array:
        small = values = View(self.source).read()
        if not self.source.fingerprint_of:
            small = fingerprints.fingerprint(values, self.row)
        small = fingerprints.moments(small) if self.as_moments else small
        return HostTensor.of(fingerprints.in_type_of(small, values)).bits
