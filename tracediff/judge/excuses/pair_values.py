"""Reads both sides of a pair whole, for a second look at where they differ."""

import math

import numpy as np

from tracediff.align.model import Pair
from tracediff.judge.rounding.noise import Noise, checks_within
from tracediff.measure.floats import LARGEST_READ, finite_floats
from tracediff.measure.measurement import Measurement, Rows
from tracediff.measure.sketches.samples import is_sketched
from tracediff.trace.dtypes import Array


def is_readable(pair: Pair) -> bool:
    return (
        pair.is_measurable
        and bool(pair.reference.shape)
        and 0 < pair.reference.size <= LARGEST_READ
    )


def whole_values(pair: Pair) -> tuple[Array, Array]:
    """With zeros at padded positions."""
    keep = True if pair.keep is None else pair.keep
    # The whole side of scores that agree stands in for their sketch.
    views = [view for view in (pair.reference, pair.candidate) if not is_sketched(view)]
    return keep * finite_floats(views[0].read()), keep * finite_floats(views[-1].read())


def has_rows(pair: Pair, rows: int) -> bool:
    """Whether its leading axes hold this many rows."""
    return pair.is_measurable and rows in np.cumprod([1, *pair.reference.shape])


def row_errors(ours: Array, theirs: Array, rows: int) -> Array:
    """Each row's error, relative to its larger side."""
    ours, theirs = ours.reshape(rows, -1), theirs.reshape(rows, -1)
    sizes = np.maximum(np.linalg.norm(ours, axis=1), np.linalg.norm(theirs, axis=1))
    errors: Array = np.linalg.norm(theirs - ours, axis=1) / np.where(sizes, sizes, 1)
    return errors


def rows_agree(pair: Pair, ours: Array, theirs: Array, allowed: Noise) -> bool:
    """Whether these rows of a pair would pass by themselves."""
    if pair.reference.dtype.is_exact or not ours.size:
        return np.array_equal(ours, theirs)
    squares = [
        (values**2).reshape(len(values), -1).mean(axis=1)
        for values in (theirs - ours, ours, theirs)
    ]
    error, our_size, their_size = (math.sqrt(rows.mean()) for rows in squares)
    measured = Measurement(
        elements=ours.size,
        error_size=error,
        reference_size=our_size,
        candidate_size=their_size,
        rows=Rows.of(np.sqrt(squares[0]), np.sqrt(np.maximum(*squares[1:]))),
    )
    return all(check.holds for check in checks_within(allowed, pair, measured))
