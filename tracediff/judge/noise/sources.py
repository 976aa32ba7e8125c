"""The one interface that gives a pair its allowance, and the two sources behind it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from tracediff.judge import kernels, tuning
from tracediff.judge.checks import is_discrete
from tracediff.judge.context import PairContext, ValueKind, first_update
from tracediff.judge.history import History, remembered
from tracediff.judge.model import Ruling
from tracediff.judge.noise import forward, results, training
from tracediff.judge.noise.allowance import Allowance, Noise, TermName, term
from tracediff.judge.noise.precision import is_low
from tracediff.judge.noise.rounding import EXACT
from tracediff.judge.quantized.formats import is_quantized
from tracediff.trace.stages import FORWARD, Stage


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
    ValueKind.KERNEL_GRADIENT: kernels.of_gradient,
    ValueKind.NAMED_GRADIENT: training.of_named_gradient,
    ValueKind.STATE: training.of_state,
    ValueKind.LOADED: training.of_loaded_weight,
    ValueKind.UPDATE: training.of_update,
    ValueKind.STATISTIC: training.of_statistic,
    ValueKind.DRIFTED: training.of_drifted_weight,
    ValueKind.SAMPLED_UPDATE: training.of_sampled_update,
    # A setting must be equal, and an unchanged weight keeps its earlier checks.
    ValueKind.SETTING: lambda _: EXACT,
    ValueKind.UNCHANGED: lambda _: EXACT,
}
_FLOORS: Mapping[ValueKind, Callable[[PairContext], Allowance]] = {
    ValueKind.FORWARD: forward.least_of_call_tensor,
    ValueKind.RESULT: results.least_of_result,
    ValueKind.GRADIENT: training.least_of_gradient,
    ValueKind.KERNEL_GRADIENT: kernels.least_of_gradient,
}
"""What is allowed however little noise was measured, since a port may use another algorithm.

For any other kind, that is its whole estimate.
"""
_NEVER_MEASURED = (
    ValueKind.LOADED,
    ValueKind.SETTING,
    ValueKind.UNCHANGED,
    ValueKind.UPDATE,  # Each element is held to the error of its own gradient.
)


class Estimated:
    """Allowances from formulas, one for each kind of value."""

    def allowance(self, context: PairContext) -> Allowance:
        return _FORMULAS[context.kind](context)


@dataclass(frozen=True)
class Measured:
    """Allowances from measured noise, where there is any. The rest come from `unmeasured`."""

    unmeasured: NoiseSource

    def allowance(self, context: PairContext) -> Allowance:
        if context.noise is None or context.kind in _NEVER_MEASURED:
            return self.unmeasured.allowance(context)
        is_half = is_low(context.source_eps)
        margin = tuning.HALF_NOISE_GAIN if is_half else tuning.FLOAT32_NOISE_GAIN
        allowed = _expected(context, context.noise).times(TermName.NOISE_MARGIN, margin)
        floor = _FLOORS.get(context.kind) if _is_like_measured_runs(context) else None
        return allowed.at_least((floor or self.unmeasured.allowance)(context))


def _expected(context: PairContext, noise: Noise) -> Allowance:
    """A pair's measured noise, in proportion to the error that its sources turned out to have.

    So it still says what this code added, also where a choice tipped in only some of the runs.
    """
    pair, eps = context.pair, context.source_eps
    if pair.reference.size < context.entry.size:  # A part of a tensor may be its worst.
        noise = noise.replace(typical=noise.worst)
    ratios = [
        max(source.measurement.typical_row / eps, tuning.HALF_ROUNDING.typical)
        / max(own.typical, tuning.HALF_ROUNDING.typical)
        for source in _sources(context)
        if source.status.agrees and not is_discrete(source.pair)
        if (own := context.history.noise.in_eps(source.entry, eps))
    ]
    measured = term(TermName.MEASURED, noise)
    return measured.times(TermName.SOURCES_SHARE, max(ratios)) if ratios else measured


def _sources(context: PairContext) -> Sequence[Ruling]:
    """The judged values that a pair was last computed from."""
    match context.kind:
        case ValueKind.FORWARD:
            in_hand = context.upstream.frame.rulings
            return [*in_hand[:1], *in_hand[-tuning.MOST_SOURCES_TRIED :]]
        case ValueKind.RESULT:
            return list(context.recipe.sources.values())
    return []


def _is_like_measured_runs(context: PairContext) -> bool:
    """Whether a pair has no source of error that the reference's own runs lack.

    Only then can measured noise narrow an estimate. After an update, a candidate that keeps its
    weights in half precision has such a source.
    """
    if context.kind is ValueKind.KERNEL_GRADIENT:
        return True
    if context.entry.step > first_update(context.history):
        return False
    if context.kind is not ValueKind.FORWARD:
        return not _has_other_sources(context.history, context.entry.step)
    carried = context.upstream.carried
    return not (carried.is_quantized or carried.is_excused or forward.is_copied_input(context))


@remembered
def _has_other_sources(history: History, step: int) -> bool:
    rulings = history.of_stage(step, Stage.PARAMETERS, *FORWARD)
    return bool(history.quantizing) or any(r.excuse or is_quantized(r.pair) for r in rulings)
