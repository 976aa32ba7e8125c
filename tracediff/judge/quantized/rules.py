"""Rules on the parts of two quantised tensors, and then on their decoded values."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tracediff.align.model import Pair
from tracediff.judge import tuning
from tracediff.judge.checks import row_checks, share_of
from tracediff.judge.context import PairContext
from tracediff.judge.history import first_difference
from tracediff.judge.model import Check, Excuse, Quantity, Reason, Ruling, Status, Unit
from tracediff.judge.noise.allowance import TermName, term
from tracediff.judge.noise.precision import FLOAT32_EPS
from tracediff.judge.noise.rounding import least_noise
from tracediff.judge.quantized.formats import (
    QuantizedPair,
    allowed_by_format,
    implied_errors,
    part_name,
    source_of,
)
from tracediff.judge.quantized.thresholds import Thresholds
from tracediff.trace.model import Role
from tracediff.trace.quantized.parts import PartName
from tracediff.trace.stages import Stage

_OF_WEIGHTS = (Stage.PARAMETERS, Stage.UPDATES)


class PartJudge:
    """Judges the scales, offsets and codes of one pair of quantised tensors."""

    def __init__(self, whole: PairContext) -> None:
        self._whole = whole

    def rule_on(self, part: Pair) -> Ruling:
        """Parts must be equal, but for what changes no value or what rounding has tipped."""
        name, measured = part_name(part), self._whole.history.measured[part]
        assert name is not None
        count, tolerance = max(measured.outside, measured.unequal_bits), self._whole.tolerance
        check, excuse = Check(Quantity.UNEQUAL_PART, count, 0, facts={"part": name}), None
        difference = self._difference_before() if count else None
        if count and not tolerance.exact:
            where = np.flatnonzero(self._thresholds.quantized.differing(name))
            if where.size:
                allowed = share_of(measured.elements, tolerance.mismatch_fraction or 0.0)
                check = check.replace(observed=where.size, allowed=allowed)
                reason = None if check.holds else self._reason(name, difference)
                excuse = reason and Excuse.of(reason, Unit.ELEMENTS, where)
            else:
                excuse = Excuse.of_whole(Reason.SAME_VALUES, part.reference.entry)
        if excuse:
            return Ruling(part, measured, Status.EXCUSED, [check], excuse=excuse)
        status = Status.PASS if check.holds else Status.after(difference)
        return Ruling(part, measured, status, [check])

    def _reason(self, name: PartName, difference: Ruling | None) -> Reason | None:
        tolerance = self._whole.tolerance
        has_share = tolerance.mismatch_fraction is not None
        if tolerance.is_explicit and not has_share:
            return Reason.TOLERANCE_ON_VALUES
        if difference or (has_share and name is PartName.CODES):
            return None
        return Reason.TIPPED_CODES if self._thresholds.is_tipped(name) else None

    def _difference_before(self) -> Ruling | None:
        whole = self._whole
        if failed := whole.failed_part():
            return failed
        if whole.entry.stage in _OF_WEIGHTS:
            return first_difference(whole.history.of_weight(whole.pair, *_OF_WEIGHTS))
        return None if whole.entry.role is Role.NAMED else whole.upstream.difference

    @cached_property
    def _thresholds(self) -> Thresholds:
        pair, upstream = self._whole.pair, self._whole.upstream
        quantized = QuantizedPair.of(pair)
        assert quantized is not None
        if source := source_of(pair, reversed(upstream.frame.rulings)):
            return Thresholds(quantized, source, source.measurement.typical_row)
        noise = upstream.carried.noise | least_noise(FLOAT32_EPS)
        return Thresholds(quantized, None, noise.typical)


def decoded_checks(
    context: PairContext, as_floats: Sequence[Check]
) -> tuple[list[Check], Excuse | None]:
    """The checks of a quantised pair's values, and its excuse.

    `as_floats` are the checks that it would have if it were not quantised.
    """
    pair, measured, tolerance = context.pair, context.measured, context.tolerance
    if context.failed_part():
        decoding = term(TermName.ROUNDING, tuning.ARITHMETIC_ROUNDING * FLOAT32_EPS)
        return row_checks(decoding, pair, measured), None
    allowances = {check.quantity: check.allowance for check in as_floats}
    checks = [
        Check.within(own.plus(TermName.FORMAT, check.allowed), check.quantity, check.observed)
        if (own := allowances.get(check.quantity))
        else check
        for check in row_checks(term(TermName.FORMAT, allowed_by_format(pair)), pair, measured)
    ]
    if pair.is_sampled and not tolerance.is_explicit:
        checks += _tipping_checks(context)
    if tolerance.mismatch_fraction is not None and QuantizedPair.of(pair):
        return checks, Excuse.of_whole(Reason.TOLERANCE_ON_CODES, context.entry)
    return checks, None


def _tipping_checks(context: PairContext) -> list[Check]:
    """A tighter check of the error between two sampled tensors of one quantised format.

    Their codes cannot be compared, but like quantisers differ only where noise crosses a threshold.
    Empty if the formats are not alike.
    """
    ref, cand = context.pair.entries
    if ref.dtype != cand.dtype:
        return []
    small, large = sorted(error.typical for error in implied_errors(context.pair))
    if large > tuning.MOST_LIKE_FORMATS_RATIO * small:
        return []
    tipped = tuning.TIPPED_CODES * math.sqrt(large * context.upstream.carried.noise.typical)
    allowance = term(TermName.FORMAT, tuning.FEW_TIPPED_SHARE * large)
    allowance = allowance.plus(TermName.TIPPED_CODES, tipped)
    return [Check.within(allowance, Quantity.ERROR, context.measured.typical_row)]
