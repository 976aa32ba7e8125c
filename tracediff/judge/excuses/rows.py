"""Judges the rest of a pair, once an excuse has taken some of its rows or elements out."""

import math

import numpy as np

from tracediff.align.model import Pair
from tracediff.judge.checks import row_checks
from tracediff.judge.noise.allowance import Allowance
from tracediff.measure.floats import LARGEST_READ, finite_floats
from tracediff.measure.measurement import Measurement, Rows
from tracediff.trace.dtypes import Array


def fits_in_memory(pair: Pair) -> bool:
    """Whether a pair has rows, and is small enough for a second look."""
    view = pair.reference
    return pair.is_measurable and bool(view.shape) and 0 < view.size <= LARGEST_READ


def is_readable(pair: Pair) -> bool:
    """Whether every element of both sides can be looked at."""
    return fits_in_memory(pair) and not pair.is_sampled


def has_rows(pair: Pair, rows: int) -> bool:
    """Whether its leading axes hold this many rows."""
    return pair.is_measurable and rows in np.cumprod([1, *pair.reference.shape])


def row_count(pair: Pair) -> int:
    return pair.reference.size // pair.reference.shape[-1]


def as_rows(pair: Pair, rows: int) -> tuple[Array, Array]:
    """Both sides as matrices, with zeros for padding. A whole side stands in for a sampled one."""
    keep = True if pair.keep is None else pair.keep
    views = [view for view in pair.views if not view.is_sampled]
    ref, cand = (keep * finite_floats(view.read()) for view in (views[0], views[-1]))
    return ref.reshape(rows, -1), cand.reshape(rows, -1)


def row_errors(ref: Array, cand: Array) -> Array:
    """Each row's error, relative to its larger side."""
    sizes = np.maximum(np.linalg.norm(ref, axis=-1), np.linalg.norm(cand, axis=-1))
    errors: Array = np.linalg.norm(cand - ref, axis=-1) / np.where(sizes, sizes, 1)
    return errors


def rows_agree(pair: Pair, ref: Array, cand: Array, allowance: Allowance) -> bool:
    """Whether these rows of a pair would pass by themselves."""
    if pair.reference.dtype.is_exact or not ref.size:
        return np.array_equal(ref, cand)
    squares = [(x**2).reshape(len(x), -1).mean(axis=1) for x in (cand - ref, ref, cand)]
    error, reference_size, candidate_size = (math.sqrt(rows.mean()) for rows in squares)
    measured = Measurement(
        elements=ref.size,
        error_size=error,
        reference_size=reference_size,
        candidate_size=candidate_size,
        rows=Rows.of(np.sqrt(squares[0]), np.sqrt(np.maximum(*squares[1:]))),
    )
    return all(check.holds for check in row_checks(allowance, pair, measured))
