"""One pass over a pair of tensors, a cache-sized block at a time."""

import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from tracediff.measure import differences, rows
from tracediff.measure.blocks import flat_range, scratch
from tracediff.measure.measurement import Closeness, Measurement
from tracediff.measure.view import Shape, View
from tracediff.trace.dtypes import Array, DType
from tracediff.trace.mapped import release_pages

BLOCK = 1 << 15
_BLOCKS_BETWEEN_RELEASES = 128


def measure(
    reference: View, candidate: View, keep: Array | None = None, closeness: Closeness | None = None
) -> Measurement:
    """Measure two views of one shape. `keep` is false at masked positions, and broadcasts."""
    totals = _Totals(reference.shape, reference.dtype, candidate.dtype, closeness or Closeness())
    with np.errstate(all="ignore"):
        for start, a, b, kept in _blocks(reference, candidate, keep, totals.spans()):
            totals.add(start, a, b, kept)
        return totals.result()


def same_argmax(reference: View, candidate: View, keep: Array | None = None) -> tuple[int, int]:
    """How many rows have their largest value in the same place, and how many rows there are."""
    length = max(reference.shape[-1] if reference.shape else 1, 1)
    spans = rows.spans(reference.size, length, max(BLOCK, length))
    same = total = 0
    for _, a, b, kept in _blocks(reference, candidate, keep, spans):
        agree = _argmax(a, reference.dtype, kept) == _argmax(b, candidate.dtype, kept)
        real = agree if kept is None else agree[kept.any(axis=1)]
        same, total = same + int(np.count_nonzero(real)), total + real.size
    return same, total


def _argmax(block: Array, dtype: DType, keep: Array | None) -> Array:
    if keep is None:
        places: Array = block.argmax(axis=1)
        return places
    values = differences.plain(block, dtype)
    lowest = values.min() if dtype.is_exact else -np.inf
    places = np.where(keep, values, lowest).argmax(axis=1)
    # A masked place wins only by a tie, where every real value is the lowest.
    real: Array = np.where(keep[np.arange(len(keep)), places], places, keep.argmax(axis=1))
    return real


def _blocks(
    reference: View, candidate: View, keep: Array | None, spans: Iterable[tuple[int, int, int]]
) -> Iterator[tuple[int, Array, Array, Array | None]]:
    """Where each block starts, its two sides as matrices, and its mask if that hides anything."""
    if reference.shape != candidate.shape:
        raise ValueError(f"cannot measure shape {reference.shape} against {candidate.shape}")
    sides = reference.elements(), candidate.elements()
    mask = None if keep is None else np.broadcast_to(np.asarray(keep, bool), reference.shape)
    for number, (start, stop, count) in enumerate(spans, start=1):
        a = flat_range(sides[0], start, stop).reshape(count, -1)
        b = flat_range(sides[1], start, stop).reshape(count, -1)
        kept = None if mask is None else flat_range(mask, start, stop).reshape(count, -1)
        yield start, a, b, None if kept is None or kept.all() else kept
        if number % _BLOCKS_BETWEEN_RELEASES == 0:
            release_pages(sides[0])
            release_pages(sides[1])


class _Totals:
    def __init__(self, shape: Shape, reference: DType, candidate: DType, close: Closeness) -> None:
        self._shape = shape
        self._size = math.prod(shape)
        self._dtypes = reference, candidate
        self._exact = reference.is_exact, candidate.is_exact
        self._close = close
        self._row_length = rows.row_length(shape)
        # Narrower types cannot overflow or vanish when squared in float64.
        scaled = not {"float64", "complex128"}.isdisjoint((reference.name, candidate.name))
        self._sums = rows.RowSums(self._size, self._row_length, BLOCK, scaled=scaled)
        # Reused, so that every block is widened into memory that is already in the cache.
        wide = np.complex128 if "complex" in (reference.kind, candidate.kind) else np.float64
        self._scratch = scratch(min(self._size, BLOCK), (wide, wide, np.float64))
        self._counts: Counter[str] = Counter()
        self._non_finite = 0
        self._max_abs: float | int = 0.0
        self._worst: int | None = None
        self._first_non_finite: int | None = None

    def spans(self) -> Iterator[tuple[int, int, int]]:
        return rows.spans(self._size, self._row_length, BLOCK)

    def add(self, start: int, raw_a: Array, raw_b: Array, keep: Array | None) -> None:
        plain_a, plain_b, are_equal = self._compare(raw_a, raw_b, keep)
        a = self._widened(plain_a, 0)
        if are_equal and self._sums.add_if_finite(a):
            return
        b = self._widened(plain_b, 1)
        if all(self._exact):
            gaps = differences.integer_differences(plain_a, plain_b)
            self._note_largest(start, gaps, int(gaps.argmax()))
            errors = self._widened(gaps, 2)
        else:
            errors = self._float_errors(start, (plain_a, plain_b), a, b)
        allowed = self._close.atol + (self._close.rtol * np.abs(a) if self._close.rtol else 0)
        self._counts["outside"] += int(np.count_nonzero(errors > allowed))
        self._sums.add(errors, a, b)

    def result(self) -> Measurement:
        elements = self._size - self._counts["masked"]
        finite = elements - self._non_finite
        share = self._size / finite if finite else 0.0
        norms = self._sums.result()
        sizes = [min(norm * math.sqrt(share), sys.float_info.max) for norm in norms.whole]
        worst = self._worst if self._first_non_finite is None else self._first_non_finite
        return Measurement(
            elements=elements,
            max_abs=self._max_abs,
            mean_abs=min(norms.mean_error * share, float(self._max_abs)),
            worst_index=None
            if worst is None
            else tuple(map(int, np.unravel_index(worst, self._shape))),
            error_size=sizes[0],
            reference_size=sizes[1],
            candidate_size=sizes[2],
            cosine=norms.cosine,
            row_errors=norms.rows[0],
            row_sizes=np.maximum(norms.rows[1], norms.rows[2]),
            **self._counts,
        )

    def _compare(self, raw_a: Array, raw_b: Array, keep: Array | None) -> tuple[Array, Array, bool]:
        """Both sides in plain types with zeros where masked, and whether they are equal."""
        a = self._plain(raw_a, 0, keep)
        if keep is not None:
            self._counts["masked"] += keep.size - int(np.count_nonzero(keep))
        if raw_a.dtype == raw_b.dtype:
            unequal = differences.count_unequal_bits(raw_a, raw_b, keep)
            self._counts["unequal_bits"] += unequal
            return (a, self._plain(raw_b, 1, keep), False) if unequal else (a, a, True)
        b = self._plain(raw_b, 1, keep)
        # NumPy would round an integer to compare it with a float.
        return a, b, self._exact[0] == self._exact[1] and not np.count_nonzero(a != b)

    def _plain(self, raw: Array, side: int, keep: Array | None) -> Array:
        values = differences.plain(raw, self._dtypes[side])
        return values if keep is None else np.where(keep, values, values.dtype.type(0))

    def _widened(self, values: Array, slot: int) -> Array:
        wide = self._scratch[slot][: values.size].reshape(values.shape)
        wide[...] = values
        return wide

    def _float_errors(self, start: int, plain: tuple[Array, Array], a: Array, b: Array) -> Array:
        errors = self._scratch[2][: a.size].reshape(a.shape)
        if self._exact[0]:
            differences.mixed_differences(plain[0], b, errors)
        elif self._exact[1]:
            differences.mixed_differences(plain[1], a, errors)
        else:
            differences.float_differences(a, b, errors)
        position = int(errors.argmax())
        # A NaN or an infinity on either side makes one of the error, and argmax finds either.
        if not math.isfinite(errors.item(position)):
            self._set_aside_non_finite(start, a, b, errors)
            np.minimum(errors, sys.float_info.max, out=errors)  # A finite difference can overflow.
            position = int(errors.argmax())
        self._note_largest(start, errors, position)
        return errors

    def _set_aside_non_finite(self, start: int, a: Array, b: Array, errors: Array) -> None:
        """Count NaNs and infinities, then zero them on both sides so that the rest is measured."""
        special = ~(np.isfinite(a) & np.isfinite(b))
        nan_a, nan_b = np.isnan(a), np.isnan(b)
        unequal = special & (a != b) & ~(nan_a & nan_b)
        for name, where in {
            "reference_nans": nan_a,
            "candidate_nans": nan_b,
            "shared_nans": nan_a & nan_b,
            "reference_infinities": np.isinf(a),
            "candidate_infinities": np.isinf(b),
            "unequal_non_finite": unequal,
            "outside": unequal,
        }.items():
            self._counts[name] += int(np.count_nonzero(where))
        self._non_finite += int(np.count_nonzero(special))
        if self._first_non_finite is None and unequal.any():
            self._first_non_finite = start + int(unequal.argmax())
        for values in (a, b, errors):
            np.copyto(values, 0, where=special)

    def _note_largest(self, start: int, errors: Array, position: int) -> None:
        largest = errors.item(position)
        if largest > self._max_abs:
            self._max_abs, self._worst = largest, start + position
