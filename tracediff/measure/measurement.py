"""The numbers that describe how two tensors differ."""

import sys

import numpy as np

from tracediff.frozen import Frozen
from tracediff.trace.dtypes import Array

# A row far smaller than is usual in its tensor is judged against this share of the usual size.
SMALL_ROW = 0.25


class Closeness(Frozen, frozen=True):
    """An element is close when |candidate - reference| <= atol + rtol * |reference|."""

    atol: float = 0.0
    rtol: float = 0.0


class Rows(Frozen, frozen=True, eq=False):
    """Each row's error, and its larger side's size. Short rows, or very many, are in groups."""

    packed: bytes
    """The errors and then the sizes, in a fifth of the room that two small arrays take."""
    typical: float
    """The root mean square of the rows' relative errors, so that no huge row hides the rest."""
    worst: float

    @classmethod
    def of(cls, errors: Array, sizes: Array) -> "Rows":
        return cls.of_each(errors[None], sizes[None])[0]

    @classmethod
    def of_each(cls, errors: Array, sizes: Array) -> list["Rows"]:
        """From two matrices, with a line for each of several tensors."""
        if not sizes.size:
            return [_NO_ROWS] * len(sizes)
        is_used = sizes > 0
        used = is_used.sum(axis=1)
        middle = np.minimum(sizes.shape[1] - used + used // 2, sizes.shape[1] - 1)
        usual = np.sort(np.where(is_used, sizes, 0))[np.arange(len(sizes)), middle]
        with np.errstate(all="ignore"):
            shares = np.where(is_used, errors / np.maximum(sizes, SMALL_ROW * usual[:, None]), 0)
            typical = np.sqrt(np.square(shares).sum(axis=1) / np.maximum(used, 1))
        packed = map(np.ndarray.tobytes, np.concatenate([errors, sizes], axis=1, dtype=float))
        return list(map(cls, packed, typical.tolist(), shares.max(axis=1).tolist()))

    @property
    def errors(self) -> Array:
        return np.frombuffer(self.packed)[: len(self)]

    @property
    def sizes(self) -> Array:
        return np.frombuffer(self.packed)[len(self) :]

    def __len__(self) -> int:
        return len(self.packed) // 16


_NO_ROWS = Rows(b"", 0.0, 0.0)


class Measurement(Frozen, frozen=True, eq=False, kw_only=True):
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
    rows: Rows = _NO_ROWS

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
        return len(self.rows)

    @property
    def size(self) -> float:
        return max(self.reference_size, self.candidate_size)

    @property
    def relative_error(self) -> float:
        """The error relative to the larger side, which is always defined and at most 2."""
        return self.error_size / self.size if self.size else 0.0

    @property
    def typical_row(self) -> float:
        return self.rows.typical

    @property
    def worst_row(self) -> float:
        return self.rows.worst


class Estimate(Measurement, frozen=True, eq=False, kw_only=True):
    """A measurement from a summary: sizes are exact, errors are estimated, counts are lower bounds.

    Its `rows` are groups of the tensor's rows.
    """

    tensor_rows: int
    group_bounds: tuple[int, ...]
    """The row at which each group starts, and then where the last stops."""
    margin: float
    """The factor by which the error may be off."""
    error_ceiling: float
    """No element's error is beyond this."""
    is_identical: bool

    @property
    def row_count(self) -> int:
        return self.tensor_rows
