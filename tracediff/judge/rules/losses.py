"""Judges the loss: against the logits' error, and in later steps against the drift so far."""

import math
from collections import Counter
from statistics import median

from tracediff.align.model import Alignment, Pair
from tracediff.judge.flow import Flow
from tracediff.judge.history import History
from tracediff.judge.model import Assessment, Check, Ruling
from tracediff.judge.rounding.noise import (
    ERROR,
    Noise,
    after_many_calls,
    after_one_call,
    scale_error,
)
from tracediff.judge.rounding.precision import FLOAT32_EPS, is_low
from tracediff.judge.rules.forward import ForwardRule
from tracediff.measure.measurement import Measurement
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Role
from tracediff.trace.stages import FORWARD, Stage

DIVIDED_ELSEWHERE = "one side divides the losses of its micro-batches, and the gradients agree"
_SUMMATION = 0.25
"""A running float32 sum of n terms was seen to be off by 0.03 n eps."""
_DRIFT_GROWTH = 30
_DRIFT_LAG = 3
"""Drift is measured this many steps back, so that a steady bend cannot raise its own allowance."""
_LEAST_DRIFT = 1e-3


class LossRule:
    def __init__(self, history: History, flow: Flow, forward: ForwardRule) -> None:
        self._history = history
        self._flow = flow
        self._forward = forward
        self._drift: dict[int, float] = {}
        self._errors: dict[int, float] = {}
        self._largest_loss = 0.0
        entries = [(pair.reference.entry, measured) for pair, measured in history.measured.items()]
        self._counts = Counter(entry.step for entry, _ in entries if entry.role is Role.LOSS)
        scales = [scale_error(measured) for e, measured in entries if e.role is Role.GRADIENT]
        is_blind = not any(entry.stage is Stage.LOGITS for entry, _ in entries)
        self._unseen_eps = _forward_eps(history.alignment) if is_blind else 0.0
        self._gradients_agree = bool(scales) and median(scales) < 0.1

    def assess(self, pair: Pair, measured: Measurement) -> Assessment:
        step, history = pair.reference.entry.step, self._history
        sources = self._flow.sources_of(pair)
        self._largest_loss = max(self._largest_loss, measured.size)
        # A loss is often logged as a Python number, whose type says nothing.
        eps = max(history.precisions.of(pair), FLOAT32_EPS)
        results = list(history.agreeing_floats(step, Stage.LOGITS))
        if results:
            eps = max(eps, *(history.precisions.of_values(ruling.pair) for ruling in results))
            allowed = _from_logits(results, measured, eps)
        else:
            allowed = self._without_logits(step, measured, max(eps, self._unseen_eps))
        error, excuse = measured.relative_error, ""
        if error > allowed and (rest := self._error_once_divided(pair, measured)) <= allowed:
            error, excuse = rest, DIVIDED_ELSEWHERE
        if error <= allowed:
            self._errors[step] = max(error, self._errors.get(step, 0.0))
        differences = (r for r in history.of_stage(step, *FORWARD) if not r.status.agrees)
        return Assessment(
            [Check(ERROR, measured.relative_error, allowed)],
            follows=next(differences, None) or history.first_difference,
            excuse=excuse,
            doubt=self._forward.doubt(pair, sources),
        )

    def drift_before(self, step: int) -> float:
        """The largest error that the two runs had shown, in their results, some steps ago."""
        for earlier in range(len(self._drift), step):
            results = self._history.agreeing_floats(earlier, Stage.LOGITS)
            errors = [
                self._errors.get(earlier, 0.0),
                *(r.measurement.relative_error for r in results),
            ]
            self._drift[earlier] = max([self._drift.get(earlier - 1, 0.0), *errors])
        return self._drift.get(max(step - _DRIFT_LAG, 0), 0.0) if step else 0.0

    def _error_once_divided(self, pair: Pair, measured: Measurement) -> float:
        """Over n micro-batches, one side may divide each loss by n and the other the gradients."""
        count = self._counts[pair.reference.entry.step]
        if count < 2 or not self._gradients_agree or (measured.cosine or 0) <= 0:
            return math.inf
        small, large = sorted([measured.reference_size, measured.candidate_size])
        return abs(count * small - large) / large

    def allowed_drift(self, step: int) -> float:
        return max(_DRIFT_GROWTH * self.drift_before(step), _LEAST_DRIFT) if step else 0.0

    def _without_logits(self, step: int, measured: Measurement, eps: float) -> float:
        forward = self._history.agreeing_floats(step, *FORWARD)
        given = Noise.even(max((ruling.measurement.typical_row for ruling in forward), default=0.0))
        allowed = max(after_one_call(given, eps).typical, after_many_calls(eps).typical)
        # A loss that has fallen to almost nothing keeps the absolute error that it had.
        fallen = max(1.0, 0.1 * self._largest_loss / measured.size) if measured.size else 1.0
        return max(allowed, self.allowed_drift(step)) * fallen


def _forward_eps(alignment: Alignment) -> float:
    """A float32 loss may come from a coarser pass, whose results could not be compared."""
    results = (
        entry
        for trace in (alignment.reference, alignment.candidate)
        for entry in trace
        if entry.stage is Stage.LOGITS
    )
    return max((dtype_named(entry.dtype).eps for entry in results), default=0.0)


def _from_logits(results: list[Ruling], measured: Measurement, eps: float) -> float:
    given = max(ruling.measurement.typical_row for ruling in results)
    # A mean over many tokens has less error than one token, which half precision needs to use.
    relative = (
        2.5 * max(given, eps) if is_low(eps) else after_one_call(Noise.even(given), eps).typical
    )
    # Cross-entropy moves by at most twice what its logits do, and sums over a whole row of them.
    moved = 2 * max(ruling.measurement.error_size for ruling in results)
    summed = _SUMMATION * min(eps, FLOAT32_EPS) * longest_row(results)
    return relative + (moved + summed) / measured.size if measured.size else relative


def longest_row(results: list[Ruling]) -> int:
    return max((ruling.entry.shape[-1] for ruling in results if ruling.entry.shape), default=1)
