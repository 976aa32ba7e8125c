"""Judges a tensor of the forward pass by the error that was added on the way to it."""

from tracediff.align.model import Pair
from tracediff.judge import near_ties
from tracediff.judge.draws import Draws
from tracediff.judge.flow import Flow, Sources
from tracediff.judge.history import History
from tracediff.judge.model import Assessment, Check
from tracediff.judge.module_settings import eps_check
from tracediff.judge.noise import Noise, after_many_calls, after_one_call, checks_within
from tracediff.judge.plain import is_discrete
from tracediff.judge.precision import is_low, stored_eps
from tracediff.measure.measurement import Measurement
from tracediff.trace.model import Role
from tracediff.trace.stages import Stage

_RARE = 1e-3
"""The chance of a cancellation that is still allowed for."""
_MOST_CANCELLATION = 30
_PREPROCESSING = 1e-5


class ForwardRule:
    def __init__(self, history: History, flow: Flow) -> None:
        self._history = history
        self._flow = flow
        self._draws = Draws(history)

    def assess(self, pair: Pair, measured: Measurement) -> Assessment:
        sources = self._flow.sources_of(pair)
        checks = checks_within(self._allowance(pair, measured, sources), pair, measured)
        checks += self._setting_checks(pair)
        differs = measured.outside if is_discrete(pair) else not all(c.holds for c in checks)
        if sources.difference or not differs:
            return Assessment(checks, sources.difference, doubt=self.doubt(pair, sources))
        excuse = near_ties.excuse(pair, checks, sources.scope.rulings)
        return Assessment(checks, excuse=excuse, doubt=self.doubt(pair, sources))

    def doubt(self, pair: Pair, sources: Sources) -> str:
        return self._draws.doubt(pair, sources.scope)

    def _allowance(self, pair: Pair, measured: Measurement, sources: Sources) -> Noise:
        entry = pair.reference.entry
        if entry.stage is Stage.INPUTS and not sources.noise.typical:
            return Noise.even(max(stored_eps(pair), _PREPROCESSING))
        eps = self._history.precisions.of(pair)
        given = sources.noise | Noise.even(_bias_error(sources, measured))
        allowed = after_one_call(given, eps) * _cancellation(sources, measured, eps)
        return allowed | after_many_calls(eps) if sources.is_remote else allowed

    def _setting_checks(self, pair: Pair) -> list[Check]:
        ours, theirs = pair.entries
        if ours.role is not Role.OUTPUT or ours.call is None or theirs.call is None:
            return []
        alignment = self._history.alignment
        if ours.call in self._history.reference.children:
            return []  # A block may only hand its eps on.
        calls = alignment.reference.calls[ours.call], alignment.candidate.calls[theirs.call]
        return list(filter(None, [eps_check(*calls)]))


def _bias_error(sources: Sources, measured: Measurement) -> float:
    """A bias's error goes into the output as it is, however small the output."""
    biases = (w for w in sources.weights if w.status == "pass" and w.entry.name.endswith("bias"))
    error = max((bias.measurement.error_size for bias in biases), default=0.0)
    return min(error / measured.size, 1.0) if measured.size else 0.0


def _cancellation(sources: Sources, measured: Measurement, eps: float) -> float:
    """A result far smaller than its operands keeps their absolute error, not their relative one."""
    floats = (r for r in sources.scope.rulings[-8:] if not r.pair.reference.dtype.is_exact)
    operands = max((ruling.measurement.size for ruling in floats), default=0.0)
    if not measured.size:
        return 1.0
    # All of n sums come out c times too small with a chance of about c**-n.
    by_chance = _RARE ** (-1 / max(measured.elements, 1))
    most = by_chance if is_low(eps) else max(by_chance, _MOST_CANCELLATION)
    return max(1.0, min(operands / measured.size / (1 if by_chance > 2 else 8), most))
