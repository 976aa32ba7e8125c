"""Projects a tensor, a block at a time.

The projection is linear and keeps lengths on average. So the distance between two projections
estimates that between their tensors, and every element counts in it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, repeat

import numpy as np
from xxhash import xxh3_64

from tracediff.measure.differences import plain
from tracediff.measure.gathering import gathered
from tracediff.measure.sketches import pattern
from tracediff.measure.view import View
from tracediff.trace.arrays import raw_bytes
from tracediff.trace.dtypes import Array
from tracediff.trace.mapped import release_pages
from tracediff.trace.sketch import Form, Projection, Tallies

FILL_LIMIT = -5000.0
"""In a tensor that has fills, whatever lies below this is one."""
_BLOCK = 1 << 16
_GATHERED = 1 << 22
_LARGEST = 1e100
"""In units of the scale. Its square can still be summed."""
_NAN, _HIGH, _LOW = 1, 2, 3


@dataclass(frozen=True, eq=False, slots=True)
class _Block:
    group: int
    start: int
    raw: Array
    values: Array
    keep: Array | None

    def special(self, form: Form) -> Array:
        """True at the NaNs, infinities and fills, unless they are masked."""
        special: Array = ~np.isfinite(self.values)
        if form.has_fills:
            special |= self.values.real < FILL_LIMIT
        return special if self.keep is None else special & self.keep

    def kept(self, array: Array) -> Array:
        return array if self.keep is None else array[self.keep]


def blocks(view: View, form: Form, keep: Array | None) -> Iterator[_Block]:
    """Each lies within one group of rows, and is valid until the next is taken."""
    places = [
        (group, start, min(start + _GATHERED, stop))
        for group, (first, stop) in enumerate(pairwise(form.bounds))
        for start in range(first, stop, _GATHERED)
    ]
    spans, elements = [place[1:] for place in places], view.elements()
    masks = repeat(None) if keep is None else gathered(np.broadcast_to(keep, form.shape), spans)
    for (group, start, _), raw, mask in zip(places, gathered(elements, spans), masks, strict=False):
        for offset in range(0, raw.size, _BLOCK):
            part = slice(offset, offset + _BLOCK)
            kept = None if mask is None else mask[part]
            yield _Block(group, start + offset, raw[part], plain(raw[part], view.dtype), kept)
        if form.size > _GATHERED:
            release_pages(elements)


def project(view: View, form: Form, keep: Array | None, scale: float) -> Projection:
    by_code, squares = np.zeros((form.groups, pattern.CODES)), np.zeros(form.groups)
    tallier = _Tallier(is_exact=view.dtype.is_exact)
    with np.errstate(all="ignore"):
        for block in blocks(view, form, keep):
            special = block.special(form)
            tallier.add(block, special)
            left_out = special if block.keep is None else special | ~block.keep
            for seed, part in _parts(block.values):
                values = np.multiply(part, 1 / scale, dtype=np.float64)
                np.copyto(values, 0, where=left_out)
                if part.itemsize == 8 or scale < 1 / _LARGEST:
                    values.clip(-_LARGEST, _LARGEST, out=values)
                # Neither sum goes through BLAS, whose order of addition depends on the processor.
                codes = pattern.codes(seed, block.start, block.start + values.size)
                by_code[block.group] += np.bincount(codes, values, pattern.CODES)
                squares[block.group] += np.square(values, out=values).sum()
    targets = pattern.sums_of_codes(form.sums_in_group)
    sums = np.array([np.bincount(targets, group * pattern.WEIGHTS) for group in by_code])
    return Projection(scale, tallier.result(), np.sqrt(squares), sums)


def _parts(values: Array) -> Iterator[tuple[int, Array]]:
    yield pattern.REAL_SEED, values.real
    if values.dtype.kind == "c":
        yield pattern.IMAGINARY_SEED, values.imag


class _Tallier:
    def __init__(self, *, is_exact: bool) -> None:
        self._is_exact = is_exact
        self._nans = self._infinities = self._fills = 0
        self._specials, self._values = xxh3_64(), xxh3_64()

    def add(self, block: _Block, special: Array) -> None:
        # Frameworks differ in their default integer, so integers count by value.
        values = block.values.astype("<i8") if self._is_exact else block.raw
        self._values.update(raw_bytes(block.kept(values)).data)
        if special.any():
            found = block.values[special]
            is_nan, is_finite = np.isnan(found), np.isfinite(found)
            kinds = np.where(is_nan, _NAN, np.where(found.real > 0, _HIGH, _LOW))
            places = 4 * (block.start + np.flatnonzero(special)) + kinds
            self._specials.update(places.astype("<i8").tobytes())
            self._nans += int(is_nan.sum())
            self._fills += int(is_finite.sum())
            self._infinities += int((~is_nan & ~is_finite).sum())

    def result(self) -> Tallies:
        digests = self._specials.intdigest(), self._values.intdigest()
        return Tallies(self._nans, self._infinities, self._fills, *digests)
