"""Judges an optimizer's state by the error of the gradients that went into it."""

from tracediff.align.model import Pair
from tracediff.judge.gradients import NUMERICALLY_ZERO, GradientRule
from tracediff.judge.history import History
from tracediff.judge.model import Assessment, Check, Ruling, Status
from tracediff.judge.noise import ERROR, scale_check
from tracediff.judge.precision import stored_eps, underflow
from tracediff.measure.measurement import Measurement
from tracediff.trace.stages import Stage

_GROWTH = 6
_SETTINGS_ROUNDING = 2e-4
"""1 - 0.999 is known to four digits in float32."""


class StateRule:
    def __init__(self, history: History, gradients: GradientRule) -> None:
        self._history = history
        self._gradients = gradients
        self._usual_errors: dict[int, float] = {}

    def assess(self, pair: Pair, measured: Measurement) -> Assessment:
        history, step = self._history, pair.reference.entry.step
        earlier = history.of_weight(pair, Stage.GRADIENTS, Stage.OPTIMIZER)
        follows = next((ruling for ruling in earlier if not ruling.status.agrees), None)
        follows = follows or self.difference_in_gradients(step)
        rounding = max(_SETTINGS_ROUNDING, 2 * (step + 1) * stored_eps(pair))
        allowed = max(_GROWTH * self.gradient_error(pair), rounding)
        if measured.size:
            allowed += underflow(pair) / measured.size
        checks = [Check(ERROR, measured.relative_error, allowed)]
        if measured.elements >= 64:
            checks.append(scale_check(max(allowed / 2, rounding), measured))
        is_zero = history.is_excused(pair, Stage.GRADIENTS)
        return Assessment(checks, follows, excuse=NUMERICALLY_ZERO if is_zero else "")

    def gradient_error(self, pair: Pair) -> float:
        """The worst that this weight's gradient has been, over all the steps so far."""
        step = pair.reference.entry.step
        rulings = self._history.of_weight(pair, Stage.GRADIENTS)
        errors = [r.measurement.relative_error for r in rulings if r.status is Status.PASS]
        if len({ruling.entry.step for ruling in rulings}) <= step:
            errors.append(self._gradients.allowance(pair) / 2)  # Some steps were not recorded.
        return max([self._usual_error(step), *errors])

    def difference_in_gradients(self, step: int) -> Ruling | None:
        """Clipping lets any gradient reach every weight."""
        first = self._history.first_difference
        is_later = first and first.entry.step == step and first.entry.stage in _AFTER_GRADIENTS
        return None if is_later else first

    def _usual_error(self, step: int) -> float:
        """The error of the gradients' overall norm, by which clipping divides them all."""
        if step not in self._usual_errors:
            measured = [r.measurement for r in self._history.agreeing_floats(step, Stage.GRADIENTS)]
            ours = sum(m.reference_size**2 * m.elements for m in measured) ** 0.5
            theirs = sum(m.candidate_size**2 * m.elements for m in measured) ** 0.5
            error = abs(ours - theirs) / max(ours, theirs) if ours != theirs else 0.0
            self._usual_errors[step] = max(error, self._usual_errors.get(step - 1, 0.0))
        return self._usual_errors[step]


_AFTER_GRADIENTS = (Stage.OPTIMIZER, Stage.UPDATES)
