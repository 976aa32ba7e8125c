"""Counts a pair's values in bins: each side's, and the signed error at each reference value."""

from dataclasses import dataclass

import numpy as np

from tracediff.trace.dtypes import Array

BINS = 48
ERROR_BINS = 33
"""An odd number, so that no error at all is the middle of a bin."""


@dataclass(frozen=True)
class Distributions:
    """Of the finite values that are not masked. The counts grow as blocks are added."""

    low: float
    high: float
    largest_error: float
    sides: Array
    """The reference's and the candidate's counts, in equal bins from `low` to `high`."""
    errors: Array
    """By candidate minus reference, from the most positive; then by the reference's value."""

    @classmethod
    def empty(cls, low: float, high: float, largest_error: float) -> "Distributions":
        sides, errors = np.zeros((2, BINS), np.int64), np.zeros((ERROR_BINS, BINS), np.int64)
        return cls(low, high, largest_error, sides, errors)

    def add(self, reference: Array, candidate: Array) -> None:
        """Two flat arrays of float64."""
        places = [_bins(side, self.low, self.high, BINS) for side in (reference, candidate)]
        finite = np.isfinite(reference), np.isfinite(candidate)
        for side in (0, 1):
            self.sides[side] += np.bincount(places[side][finite[side]], minlength=BINS)
        rows = _bins(reference - candidate, -self.largest_error, self.largest_error, ERROR_BINS)
        cells = (rows * BINS + places[0])[finite[0] & finite[1]]
        self.errors[...] += np.bincount(cells, minlength=self.errors.size).reshape(-1, BINS)

    @property
    def dependence(self) -> float:
        """The share of the squared error that the reference's value predicts, as under a clamp."""
        errors = np.arange(ERROR_BINS) - ERROR_BINS // 2
        counts, total = self.errors.sum(axis=0), (errors**2 @ self.errors).sum()
        return float(((errors @ self.errors) ** 2 / counts.clip(1)).sum() / total) if total else 0.0


def _bins(values: Array, low: float, high: float, count: int) -> Array:
    half_range = high / 2 - low / 2  # The whole range can overflow.
    shares = (values / 2 - low / 2) / half_range if half_range else np.full(values.shape, 0.5)
    bins: Array = np.fmin(np.fmax(shares * count, 0), count - 1).astype(np.intp)
    return bins
