"""Judges an optimizer's state by the error of the gradients that went into it."""

import math

from tracediff.align.model import Pair
from tracediff.judge.model import Assessment, Check, Ruling, Status
from tracediff.judge.rounding.clipping import error_of_norm
from tracediff.judge.rounding.noise import ERROR, FEWEST_FOR_SCALE, scale_check
from tracediff.judge.rounding.precision import stored_eps, underflow
from tracediff.judge.rules.gradients import GradientRule
from tracediff.judge.ruling_index import NUMERICALLY_ZERO, RulingIndex
from tracediff.measure.measurement import Measurement
from tracediff.trace.stages import Stage

TIMES_THE_RATE = "one side keeps its momentum multiplied by the learning rate"
_GROWTH = 6
_SETTINGS_ROUNDING = 2e-4
"""1 - 0.999 is known to four digits in float32."""


class StateRule:
    def __init__(self, index: RulingIndex, gradients: GradientRule) -> None:
        self._index = index
        self._gradients = gradients
        self._usual_errors: dict[int, float] = {}

    def assess(self, pair: Pair, measured: Measurement) -> Assessment:
        index, step = self._index, pair.reference.entry.step
        earlier = index.of_weight(pair, Stage.GRADIENTS, Stage.OPTIMIZER)
        follows = next((ruling for ruling in earlier if not ruling.status.agrees), None)
        follows = follows or self.difference_in_gradients(step)
        rounding = max(_SETTINGS_ROUNDING, 2 * (step + 1) * stored_eps(pair))
        allowed = max(_GROWTH * self.gradient_error(pair), rounding)
        if measured.size:
            allowed += underflow(pair) / measured.size
        checks = [Check(ERROR, measured.relative_error, allowed)]
        if measured.elements >= FEWEST_FOR_SCALE:
            checks.append(scale_check(max(allowed / 2, rounding), measured))
        if not checks[0].holds and self._is_scaled_by_rate(pair, measured, allowed):
            return Assessment(checks, follows, excuse=TIMES_THE_RATE)
        is_zero = index.has_zero_gradient(pair)
        return Assessment(checks, follows, excuse=NUMERICALLY_ZERO if is_zero else "")

    def _is_scaled_by_rate(self, pair: Pair, measured: Measurement, allowed: float) -> bool:
        entry = pair.reference.entry
        rates = self._index.learning_rates(pair, entry.step)
        if entry.slot != "momentum" or rates is None or measured.cosine is None:
            return False
        small, large = sorted([measured.reference_size, measured.candidate_size])
        is_parallel = 1 - abs(measured.cosine) <= allowed**2
        return is_parallel and math.isclose(small / large, rates[0], rel_tol=allowed)

    def gradient_error(self, pair: Pair) -> float:
        """The worst that this weight's gradient has been, over all the steps so far."""
        step = pair.reference.entry.step
        rulings = self._index.of_weight(pair, Stage.GRADIENTS)
        errors = [r.measurement.relative_error for r in rulings if r.status is Status.PASS]
        if len({ruling.entry.step for ruling in rulings}) <= step:
            errors.append(self._gradients.allowance(pair) / 2)  # Some steps were not recorded.
        return max([self._usual_error(step), *errors])

    def difference_in_gradients(self, step: int) -> Ruling | None:
        """Clipping lets any gradient reach every weight."""
        first = self._index.first_difference
        is_later = first and first.entry.step == step and first.entry.stage in _AFTER_GRADIENTS
        return None if is_later else first

    def _usual_error(self, step: int) -> float:
        if step not in self._usual_errors:
            error = error_of_norm(self._index, step)
            self._usual_errors[step] = max(error, self._usual_errors.get(step - 1, 0.0))
        return self._usual_errors[step]


_AFTER_GRADIENTS = (Stage.OPTIMIZER, Stage.UPDATES)
