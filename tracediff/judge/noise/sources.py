"""The one interface that gives a pair its allowance, and the two sources behind it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from tracediff.judge.context import PairContext, ValueKind
from tracediff.judge.noise import forward, results, training
from tracediff.judge.noise.allowance import Allowance
from tracediff.judge.noise.baseline import Baseline
from tracediff.judge.noise.rounding import EXACT


class NoiseSource(Protocol):
    """Says how much error rounding may leave in a pair."""

    def allowance(self, context: PairContext) -> Allowance:
        """A function of the pair and of the rulings before it. Asking changes nothing."""


_FORMULAS: Mapping[ValueKind, Callable[[PairContext], Allowance]] = {
    ValueKind.FORWARD: forward.of_call_tensor,
    ValueKind.BRIEF: forward.of_brief_tensor,
    ValueKind.STRESS: forward.of_stressed_output,
    ValueKind.NAMED: forward.of_named_tensor,
    ValueKind.RESULT: results.of_result,
    ValueKind.LOSS: training.of_loss,
    ValueKind.GRADIENT: training.of_gradient,
    ValueKind.NAMED_GRADIENT: training.of_named_gradient,
    ValueKind.STATE: training.of_state,
    ValueKind.LOADED: training.of_loaded_weight,
    ValueKind.UPDATE: training.of_update,
    ValueKind.STATISTIC: training.of_statistic,
    ValueKind.DRIFTED: training.of_drifted_weight,
    # A setting must be equal, and an unchanged weight keeps its earlier checks.
    ValueKind.SETTING: lambda _: EXACT,
    ValueKind.UNCHANGED: lambda _: EXACT,
}


class Estimated:
    """Allowances from formulas, one for each kind of value."""

    def allowance(self, context: PairContext) -> Allowance:
        return _FORMULAS[context.kind](context)


@dataclass(frozen=True)
class Calibrated:
    """Allowances from a baseline's measured errors, which correct those of another source."""

    baseline: Baseline
    uncalibrated: NoiseSource

    def allowance(self, context: PairContext) -> Allowance:
        allowed, entry = self.uncalibrated.allowance(context), context.entry
        if entry.id not in self.baseline.in_eps:
            return allowed
        floor = self.baseline.floor(entry, context.eps)
        match context.kind:
            case ValueKind.FORWARD if not forward.is_copied_input(context):
                # After an update or a tipped choice, the baseline has gone its own way.
                if not (entry.step or context.upstream.carried.is_excused):
                    allowed = allowed.at_most(self.baseline.ceiling(entry, context.eps))
                return allowed.at_least(floor)
            case ValueKind.NAMED:
                return allowed.at_least(floor)
            case ValueKind.STATE if not training.has_every_gradient(context.history, context.pair):
                return allowed.at_least(floor)
            case ValueKind.GRADIENT:
                typical = self.baseline.typical_floor(entry, context.eps)
                return allowed.at_least(training.as_gradient(typical))
            case ValueKind.NAMED_GRADIENT:
                return allowed.at_least(training.as_named_gradient(floor))
        return allowed
