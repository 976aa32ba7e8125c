"""The numbers that describe how two tensors differ."""

import sys
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tracediff.trace.dtypes import Array

# A row far smaller than is usual in its tensor is judged against this share of the usual size.
_SMALL_ROW = 0.25


@dataclass(frozen=True)
class Closeness:
    """An element is close when |candidate - reference| <= atol + rtol * |reference|."""

    atol: float = 0.0
    rtol: float = 0.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Measurement:
    """Sizes are root mean squares, over the elements that are finite on both sides."""

    elements: int = 0
    masked: int = 0
    max_abs: float | int = 0.0
    mean_abs: float = 0.0
    worst_index: tuple[int, ...] | None = None
    error_size: float = 0.0
    reference_size: float = 0.0
    candidate_size: float = 0.0
    cosine: float | None = None
    outside: int = 0
    """Elements that are not close. Unequal infinities and NaNs never are."""
    unequal_bits: int = 0
    reference_nans: int = 0
    candidate_nans: int = 0
    shared_nans: int = 0
    reference_infinities: int = 0
    candidate_infinities: int = 0
    unequal_non_finite: int = 0
    """Elements where a NaN or an infinity stands against something else."""
    row_errors: Array = field(default_factory=lambda: np.zeros(0), repr=False)
    row_sizes: Array = field(default_factory=lambda: np.zeros(0), repr=False)
    """For each row, the larger side's size. Short rows, or very many, are taken in groups."""

    @property
    def rel_l2(self) -> float | None:
        """|candidate - reference| / |reference|. None where the reference alone is all zeros."""
        if not self.error_size:
            return 0.0
        if not self.reference_size:
            return None
        return min(self.error_size / self.reference_size, sys.float_info.max)

    @property
    def row_count(self) -> int:
        return self.row_errors.size

    @property
    def size(self) -> float:
        return max(self.reference_size, self.candidate_size)

    @property
    def relative_error(self) -> float:
        """The error relative to the larger side, which is always defined and at most 2."""
        return self.error_size / self.size if self.size else 0.0

    @property
    def typical_row(self) -> float:
        """The root mean square of the rows' relative errors, so that no huge row hides the rest."""
        return float(np.sqrt(np.mean(self._rows**2))) if self._rows.size else 0.0

    @property
    def worst_row(self) -> float:
        return float(self._rows.max(initial=0.0))

    @cached_property
    def _rows(self) -> Array:
        used = self.row_sizes > 0
        if not used.any():
            return np.zeros(0)
        sizes = self.row_sizes[used]
        usual = np.partition(sizes, sizes.size // 2)[sizes.size // 2]
        errors: Array = self.row_errors[used] / np.maximum(sizes, _SMALL_ROW * usual)
        return errors
