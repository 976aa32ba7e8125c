"""Holds a pair to its limits: an allowance, a given tolerance, or what must simply be equal."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tracediff.align.model import SIDES, Pair
from tracediff.align.ranks.values import whole_of, with_values_of
from tracediff.align.side import belongs_to_weight
from tracediff.config.tolerances import Tolerance
from tracediff.judge import tuning
from tracediff.judge.model import Check, Quantity, Ruling, Status
from tracediff.judge.noise.allowance import Allowance, Noise, TermName, scale_error, term
from tracediff.judge.noise.precision import is_low, underflow
from tracediff.judge.noise.rounding import EXACT, after_one_call
from tracediff.measure.blocks import flat_range
from tracediff.measure.distributions import kl_divergence
from tracediff.measure.engine import measure, same_argmax
from tracediff.measure.floats import finite_floats
from tracediff.measure.measurement import Closeness, Estimate, Measurement
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array
from tracediff.trace.model import Entry
from tracediff.trace.stages import Stage

_ESTIMATED = (Quantity.ERROR, Quantity.WORST_ROW, Quantity.REL_L2)


def is_discrete(pair: Pair) -> bool:
    """Whether a pair holds integers, flags or counts, which have no rounding."""
    are_exact = pair.reference.dtype.is_exact or pair.candidate.dtype.is_exact
    if are_exact and pair.present and all(view.dtype.is_exact for view in pair.present):
        return True
    return is_counter(pair)


def is_counter(pair: Pair) -> bool:
    """Whether a pair is an optimizer's count of steps, of any type. A `time_step` of 0.01 isn't."""
    entry = pair.reference.entry
    if entry.stage is not Stage.OPTIMIZER or not entry.name.endswith(("step", "steps", "count")):
        return False
    if entry.absent or len(entry.shape) > 1 or pair.is_sampled:
        return entry.absent
    values = finite_floats(pair.reference.read())
    return bool((values == values.round()).all())


# Against an allowance


def row_checks(allowance: Allowance, pair: Pair, measured: Measurement) -> list[Check]:
    """The three measures: the typical row's error, the worst row's, and that of the norm."""
    if size := measured.size:
        near_zero = tuning.UNDERFLOW_GAIN * (underflow(pair) / size)
        allowance = allowance.at_least(term(TermName.UNDERFLOW, near_zero))
    return [
        Check.within(allowance, Quantity.ERROR, measured.typical_row),
        Check.within(allowance, Quantity.WORST_ROW, measured.worst_row),
        *scale_checks(allowance, measured),
    ]


def scale_checks(allowance: Allowance, measured: Measurement) -> list[Check]:
    """The norm's error, of a tensor large enough to show a bias. Rounding has almost none."""
    if measured.elements < tuning.LEAST_ELEMENTS_FOR_SCALE:
        return []
    in_scale = scale_error(measured)
    rest = math.sqrt(max(measured.relative_error**2 - in_scale**2, 0))
    # The errors within one row can all lean the same way.
    by_chance = rest**2 + tuning.DEVIATIONS * rest / math.sqrt(measured.row_count or 1)
    allowance = allowance.plus(TermName.CHANCE_IN_SCALE, by_chance)
    return [Check.within(allowance, Quantity.SCALE, in_scale)]


def outlier_checks(allowance: Allowance, pair: Pair, measured: Measurement) -> list[Check]:
    """The error beside a few huge channels, which would hide the others. Empty if it has none."""
    shape = pair.reference.shape
    if pair.is_sampled or not pair.is_measurable or len(shape) < 2 or not measured.error_size:
        return []
    if shape[-1] > tuning.MOST_CHANNELS:
        return []
    sizes = _channel_sizes(pair.reference)
    usual = float(np.sort(sizes)[len(sizes) // 2])
    ordinary = sizes <= tuning.LEAST_OUTLIER_SIZE * usual
    if not usual or ordinary.all() or ordinary.mean() < tuning.LEAST_ORDINARY_SHARE:
        return []
    rest = measure(*pair.views, ordinary & (True if pair.keep is None else pair.keep))
    allowance = allowance.times(TermName.OUTLIERS, tuning.BESIDE_OUTLIERS_GAIN)
    return [Check.within(allowance, Quantity.BESIDE_OUTLIERS, rest.typical_row)]


def _channel_sizes(view: View) -> Array:
    """Each channel's largest value in a few rows. One that is huge in fewer can hide nothing."""
    elements, width = view.elements(), view.shape[-1]
    step = math.ceil(elements.size / width / tuning.MOST_ROWS_FOR_OUTLIERS)
    if elements.flags.c_contiguous:
        rows = elements.reshape(-1, width)[::step]
    else:
        starts = range(0, elements.size, width * step)
        rows = np.array([flat_range(elements, start, start + width) for start in starts])
    sizes: Array = np.maximum.reduce(np.abs(rows.real.astype(np.float64)))
    return sizes


def with_margin(checks: Sequence[Check], measured: Measurement) -> list[Check]:
    """The checks, widened by how far an estimated error may be off, so that chance fails none."""
    if not isinstance(measured, Estimate):
        return list(checks)

    def widened(check: Check) -> Check:
        if check.allowance is None:
            return check.replace(allowed=check.allowed * measured.margin)
        allowance = check.allowance.times(TermName.SUMMARY, measured.margin)
        return Check.within(allowance, check.quantity, check.observed)

    return [widened(check) if check.quantity in _ESTIMATED else check for check in checks]


def elements_outside(ruling: Ruling) -> int:
    """How many elements are beyond a pair's limit. For an allowance, this reads the pair again."""
    pair, measured, tolerance = ruling.pair, ruling.measurement, ruling.tolerance
    if tolerance.is_elementwise or tolerance.exact or is_discrete(pair):
        return measured.outside
    if ruling.status is Status.PASS:
        return 0
    if not pair.is_measurable:
        return measured.elements
    allowed = (check.allowed for check in ruling.checks if check.quantity is Quantity.ERROR)
    relative = tolerance.rel_l2 or next(allowed, 0)
    atol = relative * measured.size if tolerance.max_abs is None else tolerance.max_abs
    return measure(*pair.views, pair.keep, Closeness(atol)).outside


# What no allowance forgives


def blatant_fault(pair: Pair, measured: Measurement, tolerance: Tolerance) -> Check | None:
    """A broken sanity rule, another shape or type, or a NaN. No excuse covers these."""
    ref, cand = pair.views
    if broken := broken_sanity_rule(cand.entry, tolerance):
        return broken
    if not (pair.is_measurable or ref.entry.absent or cand.entry.absent):
        return Check.failed(Quantity.SHAPE, reference=list(ref.shape), candidate=list(cand.shape))
    if measured.unequal_non_finite:
        counts = {
            "candidate": (measured.candidate_nans, measured.candidate_infinities),
            "reference": (measured.reference_nans, measured.reference_infinities),
        }
        return Check(Quantity.NON_FINITE, measured.unequal_non_finite, 0, facts=counts)
    if measured.shared_nans and not tolerance.equal_nan:
        return Check(Quantity.SHARED_NAN, measured.shared_nans, 0)
    compares_bits = tolerance.exact or "opaque" in (ref.dtype.kind, cand.dtype.kind)
    # Frameworks differ in their default integer, so integers compare by value.
    types_clash = ref.dtype != cand.dtype and not ref.dtype.kind == cand.dtype.kind == "integer"
    if compares_bits and pair.is_measurable and types_clash:
        return Check.failed(Quantity.DTYPE, reference=ref.entry.dtype, candidate=cand.entry.dtype)
    return None


def broken_sanity_rule(entry: Entry, tolerance: Tolerance) -> Check | None:
    """The rule `finite` or `nonzero`, if it is given and a candidate's tensor breaks it."""
    if not (tolerance.finite or tolerance.nonzero) or entry.absent or not entry.size:
        return None  # An absent gradient is that of a frozen weight.
    alone = measure(View(entry), View(entry))
    nans, infinities = alone.candidate_nans, alone.candidate_infinities
    if tolerance.finite and (nans or infinities):
        counts = {"nans": nans, "infinities": infinities}
        return Check(Quantity.FINITE, nans + infinities, 0, facts=counts)
    if tolerance.nonzero and not (alone.candidate_size or nans or infinities):
        return Check.failed(Quantity.NONZERO)
    return None


def discrete_check(pair: Pair, measured: Measurement, tolerance: Tolerance) -> Check:
    """Integers must be equal, but for the share that `mismatch_fraction` lets off."""
    share = 0.0 if is_counter(pair) else tolerance.mismatch_fraction or 0.0
    has_other_limit = bool(tolerance.atol or tolerance.rtol or tolerance.max_abs)
    return Check(
        Quantity.UNEQUAL_ELEMENTS,
        measured.outside,
        share_of(measured.elements, share),
        facts={"has_other_limit": True} if has_other_limit else None,
    )


# Against a tolerance that the user gave


def closeness_for(tolerance: Tolerance, pair: Pair) -> Closeness:
    """The test of single elements that a pair is to be measured with."""
    if not (tolerance.atol or tolerance.rtol) or is_discrete(pair):
        return Closeness()
    return Closeness(tolerance.atol or 0.0, tolerance.rtol or 0.0)


def explicit_checks(pair: Pair, measured: Measurement, tolerance: Tolerance) -> Iterator[Check]:
    """One check for each limit that a tolerance gives."""
    if not pair.is_measurable:
        yield Check(Quantity.PRESENT_SIZE, measured.size, tolerance.atol or 0.0)
        return
    if tolerance.exact:
        is_same_type = pair.reference.entry.dtype == pair.candidate.entry.dtype
        yield Check(Quantity.UNEQUAL_ELEMENTS, measured.unequal_bits if is_same_type else 0, 0)
    if tolerance.is_elementwise:
        allowed = share_of(measured.elements, tolerance.mismatch_fraction or 0.0)
        yield Check(Quantity.OUTSIDE, measured.outside, allowed)
    if tolerance.rel_l2 is not None:
        observed = math.inf if measured.rel_l2 is None else measured.rel_l2
        yield Check(Quantity.REL_L2, observed, tolerance.rel_l2)
    if tolerance.max_abs is not None:
        yield Check(Quantity.MAX_ABS, measured.max_abs, tolerance.max_abs)
    if pair.is_sampled:
        if tolerance.argmax or (tolerance.kl, tolerance.top1) != (None, None):
            yield Check(Quantity.UNCHECKED_ROWS, 0, 0)  # See `unproven_limit`.
        return
    if tolerance.kl is not None:
        yield Check(Quantity.KL, kl_divergence(*pair.views, pair.keep), tolerance.kl)
    if tolerance.argmax or tolerance.top1 is not None:
        same, rows = same_argmax(*pair.views, pair.keep)
        share = 0.0 if tolerance.argmax else 1 - (tolerance.top1 or 0.0)
        yield Check(Quantity.ARGMAX, rows - same, share_of(rows, share))


def unproven_limit(ruling: Ruling) -> str | None:
    """The key of a limit that an estimate did not break, but cannot vouch for either."""
    measured, given = ruling.measurement, ruling.tolerance
    if not isinstance(measured, Estimate) or measured.is_identical:
        return None
    if is_discrete(ruling.pair):
        return "mismatch_fraction"
    if given.rel_l2 is not None and (measured.rel_l2 or 0) * measured.margin > given.rel_l2:
        return "rel_l2"
    if given.max_abs is not None and measured.error_ceiling > given.max_abs:
        return "max_abs"
    if given.is_elementwise and measured.error_ceiling > (given.atol or 0):
        return _first_given(given, "mismatch_fraction", "rtol", "atol")
    return _first_given(given, "kl", "top1") or ("argmax" if given.argmax else None)


def _first_given(tolerance: Tolerance, *keys: str) -> str | None:
    return next((key for key in keys if getattr(tolerance, key) is not None), None)


def share_of(count: int, share: float) -> int:
    """That share of a count, rounded down, but not for an error in the share's last digits."""
    return math.floor(share * count * (1 + tuning.SHARE_ROUNDING))


# Among the ranks of one side


def replicas_of(view: View) -> list[View]:
    """The view with each of its differing replicas in turn; just itself if it has none."""
    whole = whole_of(view.entry)
    if whole is None or not whole.is_disputed:
        return [view]
    return [View(with_values_of(view.entry, version), view.layout) for version in whole.versions()]


def replica_checks(pair: Pair, tolerance: Tolerance) -> Iterator[Check]:
    """For each side whose ranks should hold the same values and do not, the check that fails."""
    closeness = Closeness(tolerance.atol or 0.0, tolerance.rtol or 0.0)
    for side, view in zip(reversed(SIDES), reversed(pair.views), strict=True):
        shown, *others = replicas_of(view)
        for other in others:
            apart = measure(shown, other, pair.keep if pair.is_measurable else None, closeness)
            checks = _between_replicas(view, apart, tolerance)
            if failed := next((check for check in checks if not check.holds), None):
                facts = {"side": side, "check": failed}
                yield Check(Quantity.REPLICAS, failed.observed, failed.allowed, facts=facts)
                break


def _between_replicas(view: View, apart: Measurement, tolerance: Tolerance) -> list[Check]:
    if view.dtype.is_exact or tolerance.exact or tolerance.is_elementwise:
        return [Check(Quantity.UNEQUAL_ELEMENTS, apart.outside, 0)]
    if tolerance.rel_l2 is not None:
        return [Check(Quantity.ERROR, apart.relative_error, tolerance.rel_l2)]
    if tolerance.max_abs is not None:
        return [Check(Quantity.MAX_ABS, apart.max_abs, tolerance.max_abs)]
    # Kernels that are not deterministic leave replicas a little apart. A copy is rounded once.
    eps = view.dtype.eps
    is_copied = belongs_to_weight(view.entry) and is_low(eps)
    copied = term(TermName.ROUNDING, Noise(eps / 2, eps))
    allowance = copied if is_copied else after_one_call(EXACT, eps)
    return [
        Check(Quantity.NON_FINITE, apart.unequal_non_finite, 0),
        Check.within(allowance, Quantity.ERROR, apart.typical_row),
        Check.within(allowance, Quantity.WORST_ROW, apart.worst_row),
    ]
