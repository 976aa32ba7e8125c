"""Excuses a discrete choice that rounding tipped: an index, a quantised step or a token.

The scores that the choice was made from agree. So where the two sides choose differently, the
margin must pass the test in `margins`. Choices of experts are in `experts`.
"""

import math
from collections.abc import Iterator

import numpy as np

from tracediff.align.model import Pair, TokenMismatch
from tracediff.judge import margins, tuning
from tracediff.judge.checks import is_discrete
from tracediff.judge.context import PairContext
from tracediff.judge.excuses.rows import as_rows, fits_in_memory, is_readable, row_count, rows_agree
from tracediff.judge.model import Excuse, Reason, Ruling, Status, Unit
from tracediff.judge.noise.allowance import Allowance
from tracediff.judge.noise.precision import stored_eps
from tracediff.judge.noise.results import TIPPED_ERROR
from tracediff.measure.floats import finite_floats
from tracediff.measure.values import known_values
from tracediff.trace.dtypes import Array


def noisy_sources(context: PairContext) -> Iterator[Ruling]:
    """The tensors near a pair that agree but have some error, latest first."""
    nearby = context.dataflow.nearby(context.upstream.frame)
    passed = (ruling for ruling in nearby if ruling.status is Status.PASS)
    noisy = [r for r in passed if r.measurement.error_size and fits_in_memory(r.pair)]
    return reversed(noisy[-tuning.MOST_SOURCES_TRIED :])


def has_no_whole_side(pair: Pair) -> bool:
    """Whether both sides are only sampled, so that no margin can be read from them."""
    return all(view.is_sampled for view in pair.views)


def score_error(source: Ruling, ref: Array, cand: Array) -> Array:
    """For each row of scores, the most that one is off by: here, or once it is rounded again."""
    rounding = stored_eps(source.pair) / 2 * np.abs(ref).max(axis=1, keepdims=True)
    error: Array = np.abs(cand - ref).max(axis=1, keepdims=True) + rounding
    if source.pair.is_sampled:
        return np.asarray(error + margins.peak_error(source.measurement.error_size))
    return error


def tipped_indices(context: PairContext, allowance: Allowance) -> Excuse | None:
    """The rows of an argmax or a top-k in which the two sides picked scores that nearly tie."""
    pair = context.pair
    if context.difference or pair.reference.dtype.kind != "integer":
        return None
    for source in noisy_sources(context):
        rows, width = row_count(source.pair), source.pair.reference.shape[-1]
        count, remainder = divmod(pair.reference.size, rows)
        if remainder or count >= width:
            continue
        if has_no_whole_side(source.pair):
            return Excuse.of_whole(Reason.UNSEEN_TIE, context.entry)
        if is_readable(pair) and (excuse := _picked_from(source, pair, rows, count)):
            return excuse
    return None


def _picked_from(source: Ruling, pair: Pair, rows: int, count: int) -> Excuse | None:
    picks = [side.astype(np.int64) for side in as_rows(pair, rows)]
    if any(side.min() < 0 or side.max() >= source.pair.reference.shape[-1] for side in picks):
        return None
    ref, cand = as_rows(source.pair, rows)
    error = score_error(source, ref, cand)
    differing = (picks[0] != picks[1]).any(axis=1)
    scores = [np.take_along_axis(ref, side, axis=1) for side in picks]
    below_top = np.sort(ref, axis=1)[:, -count] - scores[0].min(axis=1)
    is_top = margins.is_near_tie(below_top, error[:, 0])
    is_tie = margins.is_near_tie(np.abs(scores[0] - scores[1]), error).all(axis=1)
    if not (is_top & is_tie)[differing].all():
        return None
    tipped = np.flatnonzero(differing)
    return Excuse.of(Reason.NEAR_TIE, Unit.ROWS, tipped, source=source.entry.name)


def tipped_steps(context: PairContext, allowance: Allowance) -> Excuse | None:
    """The elements of a quantiser's output whose input lay at the edge between two steps."""
    pair = context.pair
    if context.difference or not pair.is_measurable:
        return None
    for source in noisy_sources(context):
        if source.pair.reference.shape != pair.reference.shape:
            continue
        if pair.is_sampled or source.pair.is_sampled:
            excuse = _steps_by_their_number(context, source)
        else:
            excuse = _steps_by_their_margins(pair, source, allowance)
        if excuse:
            return excuse
    return None


def _steps_by_their_margins(pair: Pair, source: Ruling, allowance: Allowance) -> Excuse | None:
    rows, allowed = row_count(pair), allowance.limit.typical
    (ref, cand), (given, other) = as_rows(pair, rows), as_rows(source.pair, rows)
    gaps = np.abs(cand - ref)
    if pair.reference.dtype.is_exact:  # With no scale, only the direction can be checked.
        differing = gaps > 0
        is_step = (gaps == 1) & (np.sign(cand - ref) == np.sign(other - given))
    else:
        differing = gaps > allowed * np.maximum(np.abs(ref), np.abs(cand))
        # The edge moves with the quantiser's scale, which has as much error again as the value.
        error = 2 * np.abs(other - given) + allowed / 2 * np.abs(given)
        margin = np.abs(given - (ref + cand) / 2)
        is_step = margins.is_near_tie(margin, error) & (margin <= gaps / 2)
    is_rare = 0 < differing.sum() <= max(1, tuning.MOST_TIPPED_SHARE * ref.size)
    if not (is_rare and is_step[differing].all()):
        return None
    if not rows_agree(pair, ref, np.where(differing, ref, cand), allowance):
        return None
    tipped = np.flatnonzero(differing)
    return Excuse.of(Reason.QUANTIZED_STEP, Unit.ELEMENTS, tipped, source=source.entry.name)


def _steps_by_their_number(context: PairContext, source: Ruling) -> Excuse | None:
    """Excuses a sampled quantiser output whose error fits the expected number of near ties.

    Single margins cannot be checked in a sample, so the step size is estimated from it.
    """
    pair = context.pair
    ref, cand, given, _ = map(finite_floats, known_values(*pair.views, *source.pair.views))
    levels, unit, offset = ref[ref != 0], 1.0, 0.0
    if pair.reference.dtype.is_exact and levels.size and ref.std():
        unit = float(given.std() / ref.std())
        offset = float(given.mean() - unit * ref.mean())
    step = 2 * float(np.abs(unit * ref + offset - given).max(initial=0))
    is_quantizer = 0 < np.unique(levels).size <= tuning.MOST_DISTINCT_SHARE * levels.size
    if not is_quantizer or step * tuning.LEAST_QUANTIZED_STEPS > np.ptp(given):
        return None
    if np.mean(ref != cand) > tuning.MOST_TIPPED_SHARE:
        return None
    error = margins.peak_error(source.measurement.error_size)
    share = margins.tip_chance(error, step) + 2**2 / pair.reference.size
    if unit * context.measured.error_size > step * math.sqrt(share):
        return None
    return Excuse.of_whole(Reason.SAMPLED_QUANTIZED_STEP, context.entry, source=source.entry.name)


def tipped_result(context: PairContext, allowance: Allowance) -> Excuse | None:
    """The elements of an integer result, if no more differ than near ties in its sources can."""
    pair, measured = context.pair, context.measured
    if not (is_discrete(pair) and pair.is_measurable):
        return None
    share = min(allowance.limit.typical / TIPPED_ERROR, 1.0) ** 2
    if measured.outside > math.ceil(share * measured.elements):
        return None
    if measured.elements == 1 and measured.relative_error > allowance.limit.typical:
        return None  # A count may be off by the choices that tipped, and no more.
    if not is_readable(pair):
        return Excuse.of_whole(Reason.TIPPED_RESULT, context.entry)
    ref, cand = as_rows(pair, 1)
    return Excuse.of(Reason.TIPPED_RESULT, Unit.ELEMENTS, np.flatnonzero(ref != cand))


def is_at_near_tie(mismatch: TokenMismatch) -> bool:
    """Whether two generations chose different tokens whose scores nearly tie."""
    if mismatch.margin is None or mismatch.noise is None:
        return False
    return bool(margins.is_near_tie(mismatch.margin, mismatch.noise))


def is_by_chance(mismatch: TokenMismatch) -> bool:
    """Whether rounding, or the drift of a training, accounts for two different tokens."""
    return is_at_near_tie(mismatch) or mismatch.is_after_training
