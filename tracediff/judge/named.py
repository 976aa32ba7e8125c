"""Judges a tensor that has only a name, and no call graph to say where its error came from."""

from tracediff.align.model import Pair
from tracediff.judge.flow import Flow
from tracediff.judge.forward import ForwardRule
from tracediff.judge.gradients import NUMERICALLY_ZERO
from tracediff.judge.history import History
from tracediff.judge.losses import LossRule
from tracediff.judge.model import Assessment, Check
from tracediff.judge.noise import ERROR, Noise, after_many_calls, after_one_call, checks_within
from tracediff.judge.precision import is_low, stored_eps, underflow
from tracediff.measure.measurement import Measurement
from tracediff.trace.model import Role
from tracediff.trace.stages import Stage

_BACKWARD = (Stage.GRADIENTS, Stage.OPTIMIZER)
_GIVEN = (Stage.INPUTS, Stage.PARAMETERS)


class NamedRule:
    def __init__(
        self, history: History, flow: Flow, forward: ForwardRule, losses: LossRule
    ) -> None:
        self._history = history
        self._flow = flow
        self._forward = forward
        self._losses = losses
        stages = {pair.reference.entry.stage for pair in history.measured}
        self._trains = not stages.isdisjoint((Stage.LOSS, *_BACKWARD, Stage.UPDATES))

    def assess(self, pair: Pair, measured: Measurement) -> Assessment:
        entry, first = pair.reference.entry, self._history.first_difference
        sources = self._flow.sources_of(pair)
        eps = self._history.precisions.of(pair)
        allowed = after_many_calls(eps)
        if entry.stage in _GIVEN and is_low(eps) and not self._trains:
            allowed = Noise.even(stored_eps(pair))
        if self._history.alignment.calls:
            allowed |= after_one_call(sources.noise, eps)
        if self._trains:
            allowed |= Noise(1, 4, 1) * self._losses.allowed_drift(entry.step)
        is_accounted_for = first and (first.entry.role is not Role.NAMED or _is_given(first.pair))
        follows = first if is_accounted_for and not _is_given(pair) else None
        if entry.stage not in _BACKWARD:
            checks = checks_within(allowed, pair, measured)
            return Assessment(checks, follows, doubt=self._forward.doubt(pair, sources))
        check = Check(ERROR, measured.relative_error, min(4 * allowed.typical, 0.4))
        rounding = min(allowed.typical, 0.01) * self._history.module_size(pair) / 8
        is_zero = measured.size <= rounding + underflow(pair)
        return Assessment([check], follows, excuse=NUMERICALLY_ZERO if is_zero else "")


def _is_given(pair: Pair) -> bool:
    return pair.reference.entry.stage in _GIVEN
