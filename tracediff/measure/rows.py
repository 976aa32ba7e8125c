"""Cuts a tensor into rows, and adds up their norms without overflow or underflow."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tracediff.trace.dtypes import Array

_MOST_ROWS = 1 << 12
_SHORTEST_ROW = 16
# BLAS gives longer rows to a thread pool, which costs more than it saves on one block.
_LONGEST_DOT = 1 << 13


def row_length(shape: tuple[int, ...]) -> int:
    """The last axis, or a multiple of it where rows would be very short or very many."""
    length = max(shape[-1] if shape else 1, 1)
    rows = math.prod(shape) // length
    return length * max(-(-_SHORTEST_ROW // length), -(-rows // _MOST_ROWS))


def spans(size: int, length: int, block: int) -> Iterator[tuple[int, int, int]]:
    """The start, stop and number of rows of each block: whole rows, or a piece of a long one."""
    if length > block:
        for row in range(0, size, length):
            for start in range(row, min(row + length, size), block):
                yield start, min(start + block, row + length, size), 1
        return
    whole, stride = size - size % length, block - block % length
    for start in range(0, whole, stride):
        stop = min(start + stride, whole)
        yield start, stop, (stop - start) // length
    if whole < size:
        yield whole, size, 1


@dataclass(frozen=True)
class Norms:
    """Of the error, reference and candidate, each divided by sqrt(size) so as not to overflow."""

    rows: Array
    whole: list[float]
    mean_error: float
    cosine: float | None


class RowSums:
    """The sums over each row of each block. `scaled` is for types whose squares leave float64."""

    def __init__(self, size: int, length: int, block: int, *, scaled: bool) -> None:
        self._size = size
        self._scaled = scaled
        self._pieces_in_row = -(-length // block)
        pieces = -(-size // length) * self._pieces_in_row
        # Of the error, reference and candidate squared, of the two sides' product, of the error.
        self._sums = np.zeros((5, pieces))
        self._scales = np.full((3, pieces), sys.float_info.min if scaled else 1.0)
        self._filled = 0

    def add(self, errors: Array, a: Array, b: Array) -> None:
        """Add the next rows: three matrices of finite values."""
        place = slice(self._filled, self._filled + len(a))
        if self._scaled:
            errors, a, b = (self._scale(x, side, place) for side, x in enumerate((errors, a, b)))
        squares = [_dots(x, x) for x in (errors, a, b)]
        self._sums[:, place] = *squares, _dots(a, b), np.einsum("ij->i", errors)
        self._filled = place.stop

    def add_if_finite(self, shared: Array) -> bool:
        """Add the next rows where both sides are `shared`, unless it holds a NaN or an infinity."""
        place = slice(self._filled, self._filled + len(shared))
        if self._scaled:
            shared = self._scale(shared, slice(1, 3), place)
        squares = _dots(shared, shared)
        if not math.isfinite(squares.sum()):
            return False
        self._sums[1:4, place] = squares
        self._filled = place.stop
        return True

    def result(self) -> Norms:
        means, scales = self._sums / max(self._size, 1), self._scales
        rows = np.sqrt(means[:3]) * scales
        if self._scaled:
            rows = rows.clip((means[:3] > 0) * math.ulp(0), sys.float_info.max)
            whole = np.hypot.reduce(rows, axis=1, initial=0).clip(max=sys.float_info.max).tolist()
        else:
            whole = np.sqrt(means[:3].sum(axis=1)).tolist()
        if self._pieces_in_row > 1:
            rows = np.hypot.reduce(rows.reshape(3, -1, self._pieces_in_row), axis=2)
            rows = rows.clip(max=sys.float_info.max)
        cosine = None
        if whole[1] and whole[2]:
            products = means[3] * (scales[1] / whole[1]) * (scales[2] / whole[2])
            cosine = max(-1.0, min(float(products.sum()), 1.0))
        return Norms(rows, whole, float((means[4] * scales[0]).sum()), cosine)

    def _scale(self, rows: Array, side: int | slice, place: slice) -> Array:
        """Bring each row near 1 by a power of two of its own, so that no huge row hides another."""
        largest = np.abs(rows).max(axis=1).clip(sys.float_info.min, sys.float_info.max)
        scales = self._scales[side, place] = np.ldexp(0.5, np.frexp(largest)[1])
        scaled: Array = rows * (1 / scales)[:, None]
        return scaled


def _dots(a: Array, b: Array) -> Array:
    dots: Array = np.vecdot(a[:, :_LONGEST_DOT], b[:, :_LONGEST_DOT])
    for start in range(_LONGEST_DOT, a.shape[1], _LONGEST_DOT):
        dots += np.vecdot(a[:, start : start + _LONGEST_DOT], b[:, start : start + _LONGEST_DOT])
    return dots.real
