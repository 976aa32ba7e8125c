"""Judges the loss: against the logits' error, and in later steps against the drift so far."""

import math
from collections import Counter
from statistics import median

from tracediff.align.model import Alignment, Pair
from tracediff.judge.model import Assessment, Check, Ruling
from tracediff.judge.propagation import ErrorPropagation
from tracediff.judge.rounding.drift import Drift
from tracediff.judge.rounding.noise import (
    ERROR,
    Noise,
    after_many_calls,
    after_one_call,
    scale_error,
)
from tracediff.judge.rounding.precision import FLOAT32_EPS, is_low
from tracediff.judge.rules.forward import ForwardRule
from tracediff.judge.ruling_index import RulingIndex
from tracediff.measure.measurement import Measurement
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Role
from tracediff.trace.stages import FORWARD, Stage

DIVIDED_ELSEWHERE = "one side divides the losses of its micro-batches, and the gradients agree"
_SUMMATION = 0.25
"""A running float32 sum of n terms was seen to be off by 0.03 n eps."""
_MOST_JUDGED = 0.25
_HAS_DRIFTED = (
    "the two trainings have drifted too far apart for any fault to show. Compare fewer steps"
)


class LossRule:
    def __init__(
        self, index: RulingIndex, propagation: ErrorPropagation, forward: ForwardRule, drift: Drift
    ) -> None:
        self._index = index
        self._propagation = propagation
        self._forward = forward
        self._drift = drift
        self._largest_loss = 0.0
        entries = [(pair.reference.entry, measured) for pair, measured in index.measured.items()]
        self._counts = Counter(entry.step for entry, _ in entries if entry.role is Role.LOSS)
        scales = [scale_error(measured) for e, measured in entries if e.role is Role.GRADIENT]
        is_blind = not any(entry.stage is Stage.LOGITS for entry, _ in entries)
        self._unseen_eps = _forward_eps(index.alignment) if is_blind else 0.0
        self._gradients_agree = bool(scales) and median(scales) < 0.1

    def assess(self, pair: Pair, measured: Measurement) -> Assessment:
        step, index = pair.reference.entry.step, self._index
        sources = self._propagation.sources_of(pair)
        self._largest_loss = max(self._largest_loss, measured.size)
        # A loss is often logged as a Python number, whose type says nothing.
        eps = max(index.precisions.of(pair), FLOAT32_EPS)
        results = list(index.agreeing_floats(step, Stage.LOGITS))
        eps = max([eps, *(index.precisions.of_values(ruling.pair) for ruling in results)])
        # A loss that has fallen to almost nothing keeps the absolute error that it had.
        fallen = max(1.0, 0.1 * self._largest_loss / measured.size) if measured.size else 1.0
        if results and not any(index.is_brief(ruling.pair) for ruling in results):
            allowed = _from_logits(results, measured, eps)
        else:
            allowed = self._by_drift(step, max(eps, self._unseen_eps)) * fallen
        error, excuse = measured.relative_error, ""
        if error > allowed and (rest := self._error_once_divided(pair, measured)) <= allowed:
            error, excuse = rest, DIVIDED_ELSEWHERE
        if error <= allowed:
            ours = measured.reference_size
            self._drift.add_loss(
                step, error / fallen, ours, ours if excuse else measured.candidate_size
            )
        differences = (r for r in index.of_stage(step, *FORWARD) if not r.status.agrees)
        return Assessment(
            [Check(ERROR, measured.relative_error, allowed)],
            follows=next(differences, None) or index.first_difference,
            excuse=excuse,
            doubt=self._forward.doubt(pair, sources),
            blind=_HAS_DRIFTED * (step > 0 and self._drift.in_mean_loss() / fallen > _MOST_JUDGED),
        )

    def _error_once_divided(self, pair: Pair, measured: Measurement) -> float:
        """Over n micro-batches, one side may divide each loss by n and the other the gradients."""
        count = self._counts[pair.reference.entry.step]
        if count < 2 or not self._gradients_agree or (measured.cosine or 0) <= 0:
            return math.inf
        small, large = sorted([measured.reference_size, measured.candidate_size])
        return abs(count * small - large) / large

    def _by_drift(self, step: int, eps: float) -> float:
        forward = self._index.agreeing_floats(step, *FORWARD)
        errors = (r.measurement.typical_row for r in forward if not self._index.is_brief(r.pair))
        given = Noise.even(max(errors, default=0.0))
        rounding = max(after_one_call(given, eps).typical, after_many_calls(eps).typical)
        return max(rounding, self._drift.of_loss(step))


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
