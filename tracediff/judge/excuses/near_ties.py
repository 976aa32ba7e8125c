"""Excuses a discrete choice that rounding tipped the other way: an expert, or a quantised step.

The tensors that the choice was made from all agree. So where their two sides choose differently,
it was a near tie.
"""

import math
from collections.abc import Sequence

import numpy as np

from tracediff.align.model import Pair
from tracediff.align.side import Side
from tracediff.judge.excuses.experts import (
    MOST_TIPPED,
    ROUTED,
    TIPPED_ERROR,
    expert_counts,
    tipped_groups,
)
from tracediff.judge.excuses.pair_values import (
    has_rows,
    is_readable,
    row_errors,
    rows_agree,
    whole_values,
)
from tracediff.judge.model import Ruling, Status
from tracediff.judge.rounding.noise import Noise
from tracediff.judge.rounding.precision import stored_eps
from tracediff.measure.floats import finite_floats
from tracediff.measure.measurement import Measurement
from tracediff.measure.sketches.estimates import Estimate
from tracediff.measure.sketches.samples import is_sketched, known_values
from tracediff.text import counted
from tracediff.trace.dtypes import Array
from tracediff.trace.model import Call, Role

UNSEEN_TIE = "two sketches cannot show whether a near tie went the other way"
_MOST_CHOICES = 8
_MOST_DISTINCT = 0.6
_NEAREST_SOURCES = 16
_PEAK = 2
"""A row's largest error, in units of the usual one."""


def excuse(
    pair: Pair, measured: Measurement, allowed: Noise, sources: Sequence[Ruling], reference: Side
) -> str:
    """`allowed` is what the tensor may be off by if no choice in it was tipped."""
    noisy = [
        source
        for source in sources
        if source.status is Status.PASS
        and source.measurement.error_size
        and is_readable(source.pair)
    ]
    for source in reversed(noisy[-_NEAREST_SOURCES:]):
        lineage = list(reference.trace.lineage(pair.reference.entry.call))
        reason = ""
        block = _block_routed_by(source, reference)
        if is_sketched(source.pair.reference) and is_sketched(source.pair.candidate):
            if block in lineage or _could_be_picks(pair, source):
                return UNSEEN_TIE
        elif block in lineage:
            reason = _tipped_experts(
                pair, measured, allowed, source, is_inner=block is not lineage[0]
            )
        if not (reason or pair.is_sketched) and is_readable(pair):
            reason = _tipped_indices(pair, source) or _tipped_steps(pair, allowed, source)
        if not reason and (pair.is_sketched or source.pair.is_sketched):
            reason = _tipped_steps_in_sketch(pair, measured, source)
        if reason:
            return reason
    return ""


def _could_be_picks(pair: Pair, source: Ruling) -> bool:
    rows, width = _rows_of(source.pair)
    count, remainder = divmod(pair.reference.size, rows)
    return pair.reference.dtype.kind == "integer" and not remainder and count < width


def _tipped_indices(pair: Pair, source: Ruling) -> str:
    """An argmax or a top-k, whose two sides picked scores that are as good as equal."""
    rows, width = _rows_of(source.pair)
    count = pair.reference.size // rows
    if not _could_be_picks(pair, source):
        return ""
    picks = [side.reshape(rows, -1).astype(np.int64) for side in whole_values(pair)]
    if any(side.min() < 0 or side.max() >= width for side in picks):
        return ""
    ours, theirs = (side.reshape(rows, -1) for side in whole_values(source.pair))
    noise = _score_noise(source, ours, theirs)
    differing = (picks[0] != picks[1]).any(axis=1)
    scores = [np.take_along_axis(ours, side, axis=1) for side in picks]
    is_top = scores[0].min(axis=1) >= np.sort(ours, axis=1)[:, -count] - noise[:, 0]
    is_tie = (np.abs(scores[0] - scores[1]) <= noise).all(axis=1)
    return _tie(source, differing) if (is_top & is_tie)[differing].all() else ""


def _tipped_experts(
    pair: Pair, measured: Measurement, allowed: Noise, router: Ruling, *, is_inner: bool
) -> str:
    rows, _ = _rows_of(router.pair)
    ours, theirs = (side.reshape(rows, -1) for side in whole_values(router.pair))
    best_first = np.sort(ours, axis=1)[:, ::-1][:, : _MOST_CHOICES + 1]
    # For each row and each k: whether the k-th expert and the next are as good as equal.
    is_tie = -np.diff(best_first, axis=1) <= _score_noise(router, ours, theirs)
    if not is_tie.any():
        return ""
    is_by_token = has_rows(pair, rows)
    if is_by_token and isinstance(measured, Estimate):
        return tipped_groups(measured, allowed.typical, router.entry.name, is_tie)
    if not (is_by_token and is_readable(pair)):
        # An expert's share of the tokens. A fault here still shows where the shares are joined.
        return ROUTED if is_inner else ""
    ours, theirs = (side.reshape(rows, -1) for side in whole_values(pair))
    differing = row_errors(ours, theirs, rows) > allowed.typical
    if not rows_agree(pair, ours[~differing], theirs[~differing], allowed):
        return ""
    is_rare = 0 < differing.sum() <= max(1, MOST_TIPPED * rows)
    return _tie(router, differing) if is_rare and is_tie[differing].all(axis=0).any() else ""


def _score_noise(source: Ruling, ours: Array, theirs: Array) -> Array:
    """How far apart two scores of a row may be, and still swap: here, or once rounded again."""
    rounding = stored_eps(source.pair) * np.abs(ours).max(axis=1, keepdims=True)
    unseen = _PEAK * source.measurement.error_size if source.pair.is_sketched else 0.0
    noise: Array = 2 * (np.abs(theirs - ours).max(axis=1, keepdims=True) + unseen) + rounding
    return noise


def _tipped_steps(pair: Pair, allowed: Noise, source: Ruling) -> str:
    """Where two quantised values differ, what was quantised lies half way between them."""
    if source.pair.reference.shape != pair.reference.shape or source.pair.is_sketched:
        return ""
    (ours, theirs), (given, other) = whole_values(pair), whole_values(source.pair)
    gaps = np.abs(theirs - ours)
    if pair.reference.dtype.is_exact:
        differing = gaps > 0
        follows = np.sign(theirs - ours) == np.sign(other - given)
        is_step = (gaps == 1) & follows
    else:
        differing = gaps > allowed.typical * np.maximum(np.abs(ours), np.abs(theirs))
        reach = 4 * np.abs(other - given) + allowed.typical * np.abs(given)
        is_step = np.abs(given - (ours + theirs) / 2) <= np.minimum(reach, gaps / 2)
    count = int(differing.sum())
    if not 0 < count <= max(1, MOST_TIPPED * ours.size) or not is_step[differing].all():
        return ""
    rows, untipped = _rows_of(pair), np.where(differing, ours, theirs)
    if not rows_agree(pair, ours.reshape(rows), untipped.reshape(rows), allowed):
        return ""
    return f"{counted(count, 'value')} of {source.entry.name} lay at the edge of a quantised step"


def _tipped_steps_in_sketch(pair: Pair, measured: Measurement, source: Ruling) -> str:
    """The sample shows a quantiser, and the error is what its steps make of the source's."""
    if not pair.is_measurable or source.pair.reference.shape != pair.reference.shape:
        return ""
    views = pair.reference, pair.candidate, source.pair.reference, source.pair.candidate
    ours, theirs, given, _ = map(finite_floats, known_values(*views))
    levels, unit, offset = ours[ours != 0], 1.0, 0.0
    if pair.reference.dtype.is_exact and levels.size and ours.std():
        unit = float(given.std() / ours.std())
        offset = float(given.mean() - unit * ours.mean())
    step = 2 * float(np.abs(unit * ours + offset - given).max(initial=0))
    is_quantiser = 0 < np.unique(levels).size <= _MOST_DISTINCT * levels.size
    if not is_quantiser or step > np.ptp(given) / 4 or np.mean(ours != theirs) > MOST_TIPPED:
        return ""
    # A value is tipped with the chance that its error has of spanning a threshold.
    expected = step * source.measurement.error_size + step**2 / pair.reference.size
    if unit * measured.error_size > TIPPED_ERROR * math.sqrt(expected):
        return ""
    return f"values of {source.entry.name} at the edge of a quantised step can account for it"


def _block_routed_by(source: Ruling, reference: Side) -> Call | None:
    """The call around the one that gave these scores, if it has a set of weights for each."""
    entry, experts = source.entry, _rows_of(source.pair)[1]
    calls = list(reference.trace.lineage(entry.call))
    if entry.role is not Role.OUTPUT or experts < 2 or len(calls) < 2:
        return None
    return calls[1] if experts in expert_counts(calls[0], calls[1], reference) else None


def _tie(source: Ruling, differing: Array) -> str:
    rows = counted(int(differing.sum()), "row")
    return f"a near tie in {source.entry.name} went the other way in {rows}"


def _rows_of(pair: Pair) -> tuple[int, int]:
    return pair.reference.size // pair.reference.shape[-1], pair.reference.shape[-1]
