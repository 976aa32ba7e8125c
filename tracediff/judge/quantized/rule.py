"""Rules on the parts of two quantised tensors, and then on their values."""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import takewhile

import numpy as np

from tracediff.align.model import Pair
from tracediff.config.tolerances import Tolerance
from tracediff.judge.excuses.reparametrisation import FOLDED
from tracediff.judge.model import Assessment, Check, Ruling
from tracediff.judge.propagation import ErrorPropagation
from tracediff.judge.quantized.pair import QuantizedPair, is_quantized, part_name
from tracediff.judge.quantized.thresholds import Thresholds
from tracediff.judge.rounding.noise import ERROR, Noise, checks_within
from tracediff.judge.rounding.precision import FLOAT32_EPS
from tracediff.judge.rules.plain import share_of
from tracediff.judge.ruling_index import RulingIndex
from tracediff.measure.engine import measure
from tracediff.measure.layouts import Permute
from tracediff.measure.measurement import Measurement
from tracediff.measure.quantization_error import ImpliedError, implied_error
from tracediff.measure.view import View
from tracediff.trace.model import Role
from tracediff.trace.quantized.parts import PartName
from tracediff.trace.sketch import sketch_of
from tracediff.trace.stages import Stage

HARMLESS = "the bytes differ, as in the sign of a zero, and the values do not"
TIPPED = "rounding tipped values over a threshold of the quantiser"
BY_VALUE = "the tolerance is for the decoded values"
BY_CODES = "its codes are within mismatch_fraction"
_MARGIN = Noise(1.6, 2.5, 0.5)
"""Rounding towards zero doubles the error."""
_DECODING = Noise.even(4 * FLOAT32_EPS)
_LIKE_BLOCKS = 1.1
"""Two tensors of one format whose errors are further apart may have other blocks."""
_FEW_TIPPED = 0.5
"""In units of the format's error. It is that of one value in 50 being a step off."""
_TIPPING = 4
_NEAREST_SOURCES = 8
_UNSEEN_NOISE = 8 * FLOAT32_EPS
_NOUNS = {name: name.replace("_", " ") for name in PartName}


def with_parts(pairs: Mapping[Pair, Tolerance]) -> dict[Pair, Tolerance]:
    """Each pair of one quantised format is preceded by the pairs of its parts."""
    expanded: dict[Pair, Tolerance] = {}
    for pair, given in pairs.items():
        quantized = QuantizedPair.of(pair)
        expanded |= dict.fromkeys([*(quantized.parts() if quantized else ()), pair], given)
    return expanded


def source_of(pair: Pair, earlier: Iterable[Ruling]) -> Ruling | None:
    """The float tensor that a pair is the quantised form of. `earlier` is latest first."""
    alike = [
        ruling
        for ruling in earlier
        if ruling.status.agrees
        and ruling.pair.is_measurable
        and not ruling.pair.is_sketched
        and ruling.pair.reference.shape == pair.reference.shape
        and not (ruling.pair.reference.dtype.is_exact or is_quantized(ruling.pair))
    ]
    limit = (allowed_by_format(pair) * 2).typical
    fits = (
        ruling
        for ruling in alike[:_NEAREST_SOURCES]
        if measure(ruling.pair.reference, pair.reference).typical_row <= limit
    )
    return next(fits, None)


def allowed_by_format(pair: Pair) -> Noise:
    errors = _implied_errors(pair)
    typical, worst = (
        float(np.linalg.norm([getattr(e, key) for e in errors])) for key in ("typical", "worst")
    )
    return Noise(typical, worst, typical) * _MARGIN


def _implied_errors(pair: Pair) -> list[ImpliedError]:
    views = pair.reference, pair.candidate
    implied = (implied_error(view.entry, by_column=_is_transposed(view)) for view in views)
    errors = list(filter(None, implied))
    kept = (sketch.summary.statistics for sketch in map(sketch_of, pair.entries) if sketch)
    return errors + [ImpliedError(s.typical_format_error, s.worst_format_error) for s in kept]


def _is_transposed(view: View) -> bool:
    return len(view.entry.shape) == 2 and Permute((1, 0)) in view.layout


class QuantizedRule:
    def __init__(self, index: RulingIndex, propagation: ErrorPropagation) -> None:
        self._index = index
        self._propagation = propagation
        # Pairs come in the order of `with_parts`, so a part's whole is the next pair that is none.
        self._wholes: dict[Pair, Pair] = {}
        for pair in reversed(list(index.measured)):
            if not part_name(pair):
                whole = pair
            else:
                self._wholes[pair] = whole
        self._thresholds = lru_cache(1)(self._find_thresholds)

    def assess_part(self, pair: Pair, measured: Measurement, tolerance: Tolerance) -> Assessment:
        name, whole = part_name(pair), self._wholes[pair]
        assert name is not None
        count, quantity = max(measured.outside, measured.unequal_bits), f"unequal {_NOUNS[name]}:"
        if not count:
            return Assessment([Check(quantity, 0, 0)])
        follows = self._difference_before(whole)
        if tolerance.exact:
            return Assessment([Check(quantity, count, 0)], follows)
        thresholds = self._thresholds(whole)
        if not (differing := int(np.count_nonzero(thresholds.quantized.differing(name)))):
            return Assessment([Check(quantity, count, 0)], excuse=HARMLESS)
        share = tolerance.mismatch_fraction
        checks = [Check(quantity, differing, share_of(measured.elements, share or 0.0))]
        if share is None and tolerance.is_explicit:
            return Assessment(checks, excuse=BY_VALUE)
        is_decided = follows is not None or (share is not None and name is PartName.CODES)
        is_tipped = not (is_decided or checks[0].holds) and thresholds.explain(name)
        return Assessment(checks, follows, TIPPED if is_tipped else "")

    def widened(
        self, expected: Assessment, pair: Pair, measured: Measurement, tolerance: Tolerance
    ) -> Assessment:
        """What is expected of decoded values, given what would be expected of floats."""
        if expected.excuse == FOLDED or not (pair.is_measurable and measured.error_size):
            return expected
        if failed := self._failed_part(pair):
            return expected.replace(
                checks=checks_within(_DECODING, pair, measured), follows=failed, excuse=""
            )
        by_format = checks_within(allowed_by_format(pair), pair, measured)
        as_floats = {check.quantity: check.allowed for check in expected.checks}
        checks = [c.replace(allowed=c.allowed + as_floats.get(c.quantity, 0.0)) for c in by_format]
        if pair.is_sketched and not tolerance.is_explicit:
            checks += self._tipping_checks(pair, measured)
        is_allowed = tolerance.mismatch_fraction is not None and QuantizedPair.of(pair)
        return expected.replace(checks=checks, excuse=BY_CODES if is_allowed else "")

    def _tipping_checks(self, pair: Pair, measured: Measurement) -> list[Check]:
        """A sketch has no codes. But two like quantisers differ only where noise tips a value."""
        ours, theirs = pair.entries
        if ours.dtype != theirs.dtype:
            return []
        small, large = sorted(error.typical for error in _implied_errors(pair))
        if large > _LIKE_BLOCKS * small:
            return []
        given = self._propagation.sources_of(pair).noise.typical
        allowed = _FEW_TIPPED * large + _TIPPING * math.sqrt(large * given)
        return [Check(ERROR, measured.typical_row, allowed)]

    def _difference_before(self, whole: Pair) -> Ruling | None:
        if failed := self._failed_part(whole):
            return failed
        if whole.reference.entry.stage in (Stage.PARAMETERS, Stage.UPDATES):
            earlier = self._index.of_weight(whole, Stage.PARAMETERS, Stage.UPDATES)
            return next((ruling for ruling in earlier if not ruling.status.agrees), None)
        is_named = whole.reference.entry.role is Role.NAMED
        return None if is_named else self._propagation.sources_of(whole).difference

    def _failed_part(self, whole: Pair) -> Ruling | None:
        latest = takewhile(
            lambda r: self._wholes.get(r.pair) is whole, reversed(self._index.rulings)
        )
        return next((ruling for ruling in latest if not ruling.status.agrees), None)

    def _find_thresholds(self, whole: Pair) -> Thresholds:
        quantized, sources = QuantizedPair.of(whole), self._propagation.sources_of(whole)
        assert quantized is not None
        source = source_of(whole, reversed(sources.scope.rulings))
        noise = (
            source.measurement.typical_row if source else max(sources.noise.typical, _UNSEEN_NOISE)
        )
        return Thresholds(quantized, source, noise)
