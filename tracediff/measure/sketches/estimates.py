"""Measures a pair of which one side, or each, is a sketch."""

import math
import sys
from typing import Any

import numpy as np

from tracediff.measure.measurement import Closeness, Estimate, Rows
from tracediff.measure.sketches.frames import kept_in, projections
from tracediff.measure.sketches.projecting import FILL_LIMIT
from tracediff.measure.values import common_sample, refuse_obstacle
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array
from tracediff.trace.sketch import Form, Projection, Sketch, Tallies, sketch_of

_DEVIATIONS = 3
_MOST_UNDERESTIMATE = 8
"""Eight sums fall this far short of their group's error once in ten million times."""


def estimate(
    reference: View, candidate: View, keep: Array | None, closeness: Closeness
) -> Estimate:
    """What the sketch masks is left out, whether or not `keep` asks for that."""
    refuse_obstacle(reference, candidate, keep)
    sketch, ref, cand = projections(reference, candidate)
    form, a, b = sketch.form, ref.tallies, cand.tallies
    is_exact = reference.dtype.is_exact and candidate.dtype.is_exact
    is_comparable_in_bits = is_exact or reference.dtype == candidate.dtype
    is_identical = is_comparable_in_bits and a.value_digest == b.value_digest
    masked = _padded(sketch) + max(a.fills, b.fills) * (a.special_digest == b.special_digest)
    counted = max(form.size - masked - a.nans - a.infinities, 1)
    scale, errors, norms = _by_group(form, ref, ref if is_identical else cand)

    def size(groups: Array, count: int = counted) -> float:
        return min(float(np.hypot.reduce(groups)) / math.sqrt(count) * scale, sys.float_info.max)

    error_size, sizes = size(errors), [size(side) for side in norms]
    gaps, allowed = _sampled_errors(reference, candidate, closeness)
    margin = _margin(errors, form)
    # With every element close, the error as a whole would be within this.
    is_proven = error_size > margin * (closeness.atol + closeness.rtol * sizes[0])
    is_proven |= is_exact and not is_identical
    special = _special_counts(a, b)
    with np.errstate(all="ignore"):
        rows = np.array([errors, np.maximum(*norms)]) / math.sqrt(form.size) * scale
    return Estimate(
        tensor_rows=form.rows,
        group_bounds=tuple(bound // form.shape[-1] for bound in form.bounds),
        margin=margin,
        error_ceiling=_MOST_UNDERESTIMATE * size(errors.max(keepdims=True), 1)
        + (0 if is_identical else size(_resolution(form, norms).max(keepdims=True), 1)),
        is_identical=is_identical,
        elements=form.size - masked,
        masked=masked,
        max_abs=max(float(gaps.max(initial=0)), error_size / margin),
        mean_abs=min(float((gaps / max(gaps.size, 1)).sum()), error_size),
        error_size=error_size,
        reference_size=sizes[0],
        candidate_size=sizes[1],
        cosine=_cosine(error_size, *sizes),
        outside=max(int((gaps > allowed).sum()), int(is_proven), special["unequal_non_finite"]),
        unequal_bits=max(int(np.count_nonzero(gaps)), 1) * (not is_identical)
        if reference.dtype == candidate.dtype
        else 0,
        rows=Rows.of(*rows.clip(max=sys.float_info.max)),
        **special,
    )


def sampled_sides(reference: View, candidate: View) -> tuple[Array, Array]:
    """The sample of each side in float64, with zeros at what the projection leaves out."""
    views = reference, candidate
    positions, sides = common_sample(views)
    with np.errstate(all="ignore"):
        a, b = (side.real.astype(np.float64) for side in sides)
    counts = np.isfinite(a) & np.isfinite(b)
    for view in views:
        if (keep := kept_in(view)) is not None:
            counts &= keep.flat[positions]
        if (sketch := sketch_of(view.entry)) and sketch.form.has_fills:
            counts &= np.minimum(a, b) >= FILL_LIMIT
    return np.where(counts, a, 0), np.where(counts, b, 0)


def _by_group(form: Form, ref: Projection, cand: Projection) -> tuple[float, Array, Array]:
    """A unit; and in it, the norm of each group's error, and those of its two sides."""
    scale = max((side.scale for side in (ref, cand) if side.norms.any()), default=1.0)
    norms = np.array([side.norms * (side.scale / scale) for side in (ref, cand)])
    gaps = cand.sums * (cand.scale / scale) - ref.sums * (ref.scale / scale)
    errors = np.hypot.reduce(gaps, axis=1)
    errors[errors <= _resolution(form, norms)] = 0
    # The norms are exact, and bound the error from both sides.
    least = np.abs(norms[0] - norms[1]) - _resolution(form, norms)
    errors = errors.clip(least, norms.sum(axis=0))
    norms[1] = np.where(errors > 0, norms[1], norms[0])
    return scale, errors, norms


def _resolution(form: Form, norms: Array) -> Array:
    """What adding up a group and storing its sums may change, and so is no sign of an error."""
    summing = sys.float_info.epsilon * (4 + math.log2(form.size))
    resolution: Array = (summing + 0.75 * float(np.finfo(form.real).eps)) * norms.max(axis=0)
    return resolution


def _margin(errors: Array, form: Form) -> float:
    """An error that lies in few groups is estimated from few sums."""
    if not errors.any():
        return 1.0
    shares = np.square(errors / errors.max())
    sums = form.sums_in_group * shares.sum() ** 2 / np.square(shares).sum()
    return 1 + _DEVIATIONS / math.sqrt(2 * sums)


def _sampled_errors(reference: View, candidate: View, closeness: Closeness) -> tuple[Array, Array]:
    """The errors of the sampled elements, and what each is allowed."""
    a, b = sampled_sides(reference, candidate)
    with np.errstate(over="ignore"):
        gaps = np.abs(b - a).clip(max=sys.float_info.max)
        return gaps, closeness.atol + closeness.rtol * np.abs(a)


def _padded(sketch: Sketch) -> int:
    keep = sketch.summary.keep
    return 0 if keep is None else int((~keep).sum()) * (sketch.form.size // keep.size)


def _special_counts(a: Tallies, b: Tallies) -> dict[str, Any]:
    """Where they are not in the same places, fills count as the infinities that they stand for."""
    differ = a.special_digest != b.special_digest
    ref, cand = (side.infinities + side.fills * differ for side in (a, b))
    return {
        "reference_nans": a.nans,
        "candidate_nans": b.nans,
        "shared_nans": 0 if differ else a.nans,
        "reference_infinities": ref,
        "candidate_infinities": cand,
        "unequal_non_finite": max(abs(a.nans - b.nans), abs(ref - cand), 1) * differ,
    }


def _cosine(error: float, ref: float, cand: float) -> float | None:
    if not (ref and cand):
        return None
    # By the law of cosines, in a form that neither overflows nor cancels.
    gap = abs(ref - cand)
    return max(-1.0, min(1 - (error - gap) / ref * ((error + gap) / cand) / 2, 1.0))
