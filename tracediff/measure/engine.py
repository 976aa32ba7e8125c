"""One pass over a pair of tensors, a cache-sized block at a time."""

import math
from collections import Counter

import numpy as np

from tracediff.measure import differences
from tracediff.measure.blocks import flat_range
from tracediff.measure.measurement import Closeness, Measurement
from tracediff.measure.view import Shape, View
from tracediff.trace.dtypes import Array, DType
from tracediff.trace.mapped import release_pages

BLOCK = 1 << 16
_BLOCKS_BETWEEN_RELEASES = 64
_MOST_ROWS = 1 << 12
_SHORTEST_ROW = 16


def measure(
    reference: View, candidate: View, keep: Array | None = None, closeness: Closeness | None = None
) -> Measurement:
    """Measure two views of one shape. `keep` is false at masked positions, and broadcasts."""
    if reference.shape != candidate.shape:
        raise ValueError(f"cannot measure shape {reference.shape} against {candidate.shape}")
    totals = _Totals(reference.shape, reference.dtype, candidate.dtype, closeness or Closeness())
    sides = reference.elements(), candidate.elements()
    mask = None if keep is None else np.broadcast_to(keep, reference.shape)
    with np.errstate(all="ignore"):
        for number, start in enumerate(range(0, reference.size, BLOCK), start=1):
            stop = min(start + BLOCK, reference.size)
            a, b = (flat_range(side, start, stop) for side in sides)
            totals.add(start, a, b, None if mask is None else flat_range(mask, start, stop))
            if number % _BLOCKS_BETWEEN_RELEASES == 0:
                release_pages(sides[0])
                release_pages(sides[1])
        return totals.result()


def same_argmax(reference: View, candidate: View, keep: Array | None = None) -> tuple[int, int]:
    """How many rows have their largest value in the same place, and how many rows there are."""
    length = reference.shape[-1] if reference.shape else 1
    sides = reference.elements(), candidate.elements()
    mask = np.broadcast_to(True if keep is None else keep, reference.shape)
    stride = max(BLOCK // max(length, 1), 1) * max(length, 1)
    same = rows = 0
    for start in range(0, reference.size, stride):
        stop = min(start + stride, reference.size)
        a, b, kept = (flat_range(x, start, stop).reshape(-1, length) for x in (*sides, mask))
        real = kept.any(axis=1)
        same += int(np.count_nonzero((a.argmax(axis=1) == b.argmax(axis=1)) & real))
        rows += int(np.count_nonzero(real))
    return same, rows


class _Totals:
    def __init__(self, shape: Shape, reference: DType, candidate: DType, close: Closeness) -> None:
        self._shape = shape
        self._size = math.prod(shape)
        self._dtypes = reference, candidate
        self._close = close
        # Narrower types cannot overflow or vanish when squared in float64.
        self._needs_scaling = any(d.name in ("float64", "complex128") for d in self._dtypes)
        self._row_length = _row_length(shape)
        # Norms of the error, reference and candidate, divided by sqrt(size) so as not to overflow.
        self._rows = np.zeros((3, -(-self._size // self._row_length)))
        self._products: list[tuple[float, float, float]] = []
        self._counts: Counter[str] = Counter()
        self._non_finite = 0
        self._mean_abs = 0.0
        self._max_abs: float | int = 0.0
        self._worst: int | None = None
        self._first_non_finite: int | None = None

    def add(self, start: int, raw_a: Array, raw_b: Array, keep: Array | None) -> None:
        if keep is not None:
            self._counts["masked"] += keep.size - int(np.count_nonzero(keep))
            raw_a, raw_b = (np.where(keep, raw, np.zeros((), raw.dtype)) for raw in (raw_a, raw_b))
        a, b = map(differences.widened, (raw_a, raw_b), self._dtypes)
        if raw_a.dtype == raw_b.dtype:
            self._counts["unequal_bits"] += _count_unequal_bits(raw_a, raw_b)
        exact = [dtype.is_exact for dtype in self._dtypes]
        if all(exact):
            gaps = differences.integer_differences(raw_a, raw_b)
            self._note_largest(start, gaps)
            errors = gaps.astype(np.float64)
        else:
            if not np.isfinite(a.sum() + b.sum()):
                self._set_aside_non_finite(start, a, b)
            errors = differences.float_differences(a, b)
            if any(exact):
                errors += differences.lost_in_conversion(*((raw_a, a) if exact[0] else (raw_b, b)))
            self._note_largest(start, errors)
        allowed = self._close.atol + (self._close.rtol * np.abs(a) if self._close.rtol else 0)
        self._counts["outside"] += int(np.count_nonzero(errors > allowed))
        self._add_norms(start, errors, a, b)

    def result(self) -> Measurement:
        elements = self._size - self._counts["masked"]
        finite = elements - self._non_finite
        share = self._size / finite if finite else 0.0
        norms = [float(np.hypot.reduce(rows, initial=0.0)) for rows in self._rows]
        worst = self._worst if self._first_non_finite is None else self._first_non_finite
        return Measurement(
            elements=elements,
            max_abs=self._max_abs,
            mean_abs=min(self._mean_abs * share, float(self._max_abs)),
            worst_index=None
            if worst is None
            else tuple(map(int, np.unravel_index(worst, self._shape))),
            error_size=norms[0] * math.sqrt(share),
            reference_size=norms[1] * math.sqrt(share),
            candidate_size=norms[2] * math.sqrt(share),
            cosine=self._cosine(norms[1], norms[2]),
            row_errors=self._rows[0],
            row_sizes=np.maximum(self._rows[1], self._rows[2]),
            **self._counts,
        )

    def _set_aside_non_finite(self, start: int, a: Array, b: Array) -> None:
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
        a[special] = b[special] = 0

    def _note_largest(self, start: int, errors: Array) -> None:
        position = int(errors.argmax())
        largest = errors.item(position)
        if largest > self._max_abs:
            self._max_abs, self._worst = largest, start + position

    def _add_norms(self, start: int, *blocks: Array) -> None:
        scales = [differences.safe_scale(x) if self._needs_scaling else 1.0 for x in blocks]
        errors, a, b = (x if s == 1 else x / s for x, s in zip(blocks, scales, strict=True))
        first, offset = divmod(start, self._row_length)
        edges = np.maximum(np.arange(-offset, a.size, self._row_length), 0)
        for rows, values, scale in zip(self._rows, (errors, a, b), scales, strict=True):
            squares = np.add.reduceat((values * values.conj()).real, edges)
            touched = rows[first : first + edges.size]
            np.hypot(touched, np.sqrt(squares / self._size) * scale, out=touched)
        self._mean_abs += float(errors.sum()) / self._size * scales[0]
        # Not np.dot, whose thread pool costs more than it saves on a block this small.
        product = float(np.einsum("i,i", a.conj(), b).real) / self._size
        self._products.append((product, scales[1], scales[2]))

    def _cosine(self, norm_a: float, norm_b: float) -> float | None:
        if not (norm_a and norm_b):
            return None
        total = sum(p * (a / norm_a) * (b / norm_b) for p, a, b in self._products if p)
        return max(-1.0, min(total, 1.0))


def _row_length(shape: Shape) -> int:
    length = max(shape[-1] if shape else 1, 1)
    rows = math.prod(shape) // length
    return length * max(-(-_SHORTEST_ROW // length), -(-rows // _MOST_ROWS))


def _count_unequal_bits(a: Array, b: Array) -> int:
    words = f"u{min(a.itemsize, 8)}"
    unequal = np.ascontiguousarray(a).view(words) != np.ascontiguousarray(b).view(words)
    return int(np.count_nonzero(unequal if a.itemsize <= 8 else unequal.reshape(a.size, -1).any(1)))
