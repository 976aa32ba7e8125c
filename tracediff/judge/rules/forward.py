"""Judges a tensor of the forward pass by the error that was added on the way to it."""

from tracediff.align.model import Pair
from tracediff.judge.excuses import near_ties
from tracediff.judge.excuses.draws import Draws
from tracediff.judge.flow import Flow, Sources
from tracediff.judge.history import History
from tracediff.judge.model import Assessment, Check, Status
from tracediff.judge.quantized.twins import is_quantized
from tracediff.judge.rounding import conditioning
from tracediff.judge.rounding.noise import (
    Noise,
    after_many_calls,
    after_one_call,
    after_one_kernel,
    after_quantized_call,
    checks_within,
)
from tracediff.judge.rounding.precision import FLOAT32_EPS, stored_eps
from tracediff.judge.rules.module_settings import eps_check
from tracediff.judge.rules.plain import is_discrete
from tracediff.measure.measurement import Measurement
from tracediff.trace.model import Role
from tracediff.trace.stages import Stage

_NEAR_THE_LIMIT = 0.4
_MOST_MAGNIFIED = Noise(0.5, 2, 0.1)
_FEW = 8
"""So few elements may cancel altogether, and be left with nothing but error."""
_PREPROCESSING = 1e-5


class ForwardRule:
    def __init__(self, history: History, flow: Flow) -> None:
        self._history = history
        self._flow = flow
        self._draws = Draws(history)
        self._is_quantized = any(map(is_quantized, history.measured))

    def assess(self, pair: Pair, measured: Measurement) -> Assessment:
        sources = self._flow.sources_of(pair)
        allowed = self._allowance(pair, measured, sources)
        checks = checks_within(allowed, pair, measured) + self._setting_checks(pair)
        differs = measured.outside if is_discrete(pair) else not all(c.holds for c in checks)
        excuse = ""
        if differs and not (sources.difference or any(check.wording for check in checks)):
            nearby = self._flow.nearby(sources.scope)
            excuse = self._flow.routings.excuse(pair, measured, allowed) or near_ties.excuse(
                pair, measured, allowed, nearby, self._history.reference
            )
        return Assessment(checks, sources.difference, excuse, self.doubt(pair, sources))

    def doubt(self, pair: Pair, sources: Sources) -> str:
        return self._draws.doubt(pair, sources.scope)

    def _allowance(self, pair: Pair, measured: Measurement, sources: Sources) -> Noise:
        entry = pair.reference.entry
        if entry.stage is Stage.INPUTS and not sources.noise.typical:
            return Noise.even(max(stored_eps(pair), _PREPROCESSING))
        eps = self._history.precisions.of(pair)
        given = sources.noise | Noise.even(_bias_error(sources, measured))
        allowed = (after_quantized_call if self._is_quantized else after_one_call)(given, eps)
        # Estimating the gain reads tensors again, so it is left until it can matter.
        strain = max(check.strain for check in checks_within(allowed, pair, measured))
        if strain > _NEAR_THE_LIMIT and not sources.difference:
            magnified = allowed * conditioning.gain(pair, measured, sources)
            allowed |= magnified if measured.elements < _FEW else magnified & _MOST_MAGNIFIED
            if eps == FLOAT32_EPS:
                allowed |= Noise(4, 8, 4) * conditioning.summation_error(pair, sources)
        if sources.is_remote:
            is_kernel = sources.scope.call is not None and sources.scope.call.is_kernel
            allowed |= after_one_kernel(eps) if is_kernel else after_many_calls(eps)
        baseline = self._history.baseline
        # After an update or a tipped choice, the baseline has gone its own way.
        if not (entry.step or self._history.has_excuses) and (most := baseline.at_most(pair, eps)):
            allowed &= most
        return allowed | baseline.at_least(pair, eps)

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
    biases = (
        w for w in sources.weights if w.status is Status.PASS and w.entry.name.endswith("bias")
    )
    error = max((bias.measurement.error_size for bias in biases), default=0.0)
    return min(error / measured.size, 1.0) if measured.size else 0.0
