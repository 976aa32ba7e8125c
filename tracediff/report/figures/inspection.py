"""Reads a pair's values for a report, a block at a time."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tracediff.align.model import Pair
from tracediff.explain.axes import axes_of
from tracediff.judge.model import Ruling
from tracediff.judge.noise.precision import stored_eps
from tracediff.measure import differences
from tracediff.measure.bands import SharedPair
from tracediff.measure.rows import Pieces
from tracediff.report.figures.courses import Point
from tracediff.report.figures.distributions import Distributions
from tracediff.report.figures.heat import HIDDEN, HeatMap, Resolution, Shrinker
from tracediff.trace.dtypes import Array
from tracediff.trace.model import Trace

_BLOCK = 1 << 16
_MOST_WORST = 5


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    reference: complex
    candidate: complex
    error: float


@dataclass(frozen=True)
class Inspection:
    heat: HeatMap
    distributions: Distributions | None
    worst: Sequence[Element]


@dataclass(frozen=True)
class _Block:
    start: int
    sides: tuple[Array, Array]
    keep: Array


def inspect(ruling: Ruling, reference: Trace, resolution: Resolution) -> Inspection | None:
    """None for a pair whose values cannot be set side by side."""
    pair = ruling.pair
    kinds = (view.dtype.kind for view in (pair.reference, pair.candidate))
    if not pair.is_measurable or not pair.reference.size or "opaque" in kinds or pair.is_sampled:
        return None
    shrinker = Shrinker(pair.reference.shape, axes_of(pair, reference), resolution)
    worst: list[Element] = []
    low, high = math.inf, -math.inf
    with np.errstate(all="ignore"):
        for block in _blocks(pair):
            errors = _errors(block, equal_nan=ruling.tolerance.equal_nan)
            shrinker.add(block.start, errors)
            worst = _worst(worst, block, errors, pair.reference.shape)
            for values in _real(block):
                finite = values[np.isfinite(values)]
                low, high = float(finite.min(initial=low)), float(finite.max(initial=high))
        heat = shrinker.result(_rounding(ruling), agrees=ruling.status.agrees)
        if low > high:
            return Inspection(heat, None, worst)
        distributions = Distributions.empty(low, high, float(ruling.measurement.max_abs))
        for block in _blocks(pair):
            distributions.add(*_real(block))
    return Inspection(heat, distributions, worst)


def _rounding(ruling: Ruling) -> float:
    """The absolute error of an element that would raise no doubt."""
    relative = Point.of(ruling).allowed
    if relative is None:
        has_nans = ruling.measurement.unequal_non_finite or ruling.measurement.shared_nans
        relative = min(128 * stored_eps(ruling.pair), 0.05) if has_nans else 0.0
    return min(relative * ruling.measurement.size, 1e300)


def _blocks(pair: Pair) -> Iterator[_Block]:
    """Whole rows of the last axis, or pieces of a long one."""
    reference, candidate = pair.reference, pair.candidate
    pieces = Pieces(reference.size, reference.shape[-1] if reference.shape else 1, _BLOCK)
    for band in SharedPair(reference, candidate, pair.keep).bands(pieces, pieces.all):
        for block in band.matrices():
            ref = differences.plain(block.a, reference.dtype)
            cand = differences.plain(block.b, candidate.dtype)
            keep = np.array(True) if block.keep is None else block.keep
            yield _Block(block.start, (ref, cand), keep)


def _errors(block: _Block, *, equal_nan: bool) -> Array:
    """Infinite where a NaN or an infinity is at fault."""
    ref, cand = block.sides
    if ref.dtype.kind in "biu" and cand.dtype.kind in "biu":
        errors = differences.integer_differences(ref, cand).astype(np.float64)
    else:
        wide = np.result_type(ref, cand, np.float64)
        errors = np.abs(cand.astype(wide) - ref)
        if not np.isfinite(errors).all():
            errors = np.fmin(errors, sys.float_info.max)  # A finite difference can overflow.
            errors[~(np.isfinite(ref) & np.isfinite(cand))] = np.inf
            errors[(ref == cand) | (equal_nan & np.isnan(ref) & np.isnan(cand))] = 0
    return np.where(block.keep, errors, HIDDEN)


def _worst(
    so_far: Sequence[Element], block: _Block, errors: Array, shape: tuple[int, ...]
) -> list[Element]:
    errors = errors.ravel()
    places = np.flatnonzero(errors > (so_far[-1].error if len(so_far) == _MOST_WORST else 0))
    if len(places) > _MOST_WORST:
        least = np.partition(errors[places], -_MOST_WORST)[-_MOST_WORST]
        places = np.concatenate([places[errors[places] > least], places[errors[places] == least]])
    found = [
        Element(
            tuple(map(int, np.unravel_index(block.start + place, shape))),
            block.sides[0].item(place),
            block.sides[1].item(place),
            errors.item(place),
        )
        for place in places[:_MOST_WORST]
    ]
    return sorted([*so_far, *found], key=lambda element: -element.error)[:_MOST_WORST]


def _real(block: _Block) -> Iterator[Array]:
    kept = (side[block.keep] for side in block.sides)
    return (values.real.astype(np.float64).ravel() for values in kept)
