"""Judges a tensor of the forward pass by the error that was added on the way to it."""

import math

from tracediff.align.model import Pair
from tracediff.align.sampling import UNRELATED
from tracediff.judge.excuses import near_ties
from tracediff.judge.excuses.draws import Draws
from tracediff.judge.model import Assessment, Check, Status
from tracediff.judge.propagation import ErrorPropagation, Sources
from tracediff.judge.quantized.activations import cost_of
from tracediff.judge.rounding import conditioning
from tracediff.judge.rounding.drift import Drift
from tracediff.judge.rounding.noise import (
    Noise,
    after_many_calls,
    after_one_call,
    after_one_kernel,
    after_quantized_call,
    budget_for,
    checks_within,
)
from tracediff.judge.rounding.precision import BFLOAT16_EPS, FLOAT32_EPS, is_low, stored_eps
from tracediff.judge.rules.module_settings import ModuleSettings
from tracediff.judge.rules.plain import is_discrete
from tracediff.judge.ruling_index import RulingIndex
from tracediff.measure.measurement import Measurement
from tracediff.trace.model import Role
from tracediff.trace.operation_names import MOVES
from tracediff.trace.stages import Stage

_NEAR_THE_LIMIT = 0.4
_MOST_MAGNIFIED = Noise(0.5, 2, 0.1)
_FEW = 8
"""So few elements may cancel altogether, and be left with nothing but error."""
_CARRIED = Noise(2, 2, 0)
"""What a call may make of error beyond the budget. A bias does not grow by chance."""
_IN_BFLOAT16 = Noise(1, 1, 0.5)
"""A bias adds up where other error multiplies, and this type has no margin to spare."""
_ONE_ELEMENT = 0.4
"""The share of a tensor's error above which one element stands out."""
_MOST_ADDED = Noise(0.5, 2, 0.5)
_MOST_BUDGETS, _MOST_JUDGED = 200, 0.5
_HAS_GROWN = (
    "its error has grown from call to call until it could hide any fault, as it also does in a "
    "chaotic loop. Run fewer iterations, or use `tracediff replay --isolate`"
)
_IS_DROWNED = (
    "it has little in common with the reference's, through a fault or through quantisation. "
    "Compare the model before it is quantised, or use `tracediff replay --isolate`"
)


class ForwardRule:
    def __init__(self, index: RulingIndex, propagation: ErrorPropagation, drift: Drift) -> None:
        self._index = index
        self._propagation = propagation
        self._drift = drift
        self._draws = Draws(index)
        self._settings = ModuleSettings(index.alignment)
        self._budget = Noise()
        """The error that rounding and its other known sources account for. No call may widen it."""

    def assess(self, pair: Pair, measured: Measurement) -> Assessment:
        sources = self._propagation.sources_of(pair)
        is_late = self._index.is_brief(pair) and self._drift.has_begun(pair.reference.entry.step)
        allowed = (self._after_training if is_late else self._allowance)(pair, measured, sources)
        checks = checks_within(allowed, pair, measured) + self._setting_checks(pair)
        differs = measured.outside if is_discrete(pair) else not all(c.holds for c in checks)
        follows = sources.difference or (self._index.first_difference if is_late else None)
        excuse = ""
        if differs and not (follows or any(check.wording for check in checks)):
            nearby = self._propagation.nearby(sources.scope)
            excuse = self._propagation.routings.excuse(pair, measured, allowed) or near_ties.excuse(
                pair, measured, allowed, nearby, self._index.reference
            )
        if excuse:
            self._budget |= Noise.seen_in(measured)
        blind = _IS_DROWNED if self._index.is_quantized else _HAS_GROWN
        blind *= not is_late and self._has_outgrown(pair, measured)
        return Assessment(checks, follows, excuse, self.doubt(pair, sources), blind=blind)

    def doubt(self, pair: Pair, sources: Sources) -> str:
        return self._draws.doubt(pair, sources.scope)

    def _after_training(self, pair: Pair, measured: Measurement, sources: Sources) -> Noise:
        """The weights were not kept, so only the runs' own drift says how far apart they are."""
        entry, side = pair.reference.entry, self._index.reference
        run = side.trace.root_of(entry.call)
        is_data = entry.stage is Stage.INPUTS and run is side.roots(entry.step)[0]
        if is_data and not self._takes_results(pair):
            return _as_given(pair)
        drift = self._drift.of_results(entry.step, is_evaluation=side.is_evaluation(run))
        return Noise(1, 4, 1) * drift | after_many_calls(self._index.precisions.of(pair))

    def _takes_results(self, pair: Pair) -> bool:
        """Whether an input differed in the last step too, as a simulator's state does."""
        entry = pair.reference.entry
        earlier = (
            r
            for r in self._index.of_stage(entry.step - 1, Stage.INPUTS)
            if r.entry.name == entry.name
        )
        return any(r.measurement.typical_row and not is_low(stored_eps(r.pair)) for r in earlier)

    def _allowance(self, pair: Pair, measured: Measurement, sources: Sources) -> Noise:
        entry, eps = pair.reference.entry, self._index.precisions.of(pair)
        own = sources.of_weights | Noise.even(_bias_error(sources, measured))
        if (call := sources.scope.call) and call in self._index.quantizing:
            own |= cost_of(self._index.quantizing[call], sources.scope.rulings)
        if self._index.is_quantized and own.typical and entry.role is Role.OUTPUT:
            own |= conditioning.gain_in_small_rows(measured) * own.typical
        self._budget |= budget_for(eps) | own
        if entry.stage is Stage.INPUTS and not sources.noise.typical:
            is_near = measured.worst_row <= _as_given(pair).typical
            is_worked_out = not is_near and self._is_computed(pair)
            return _as_given(pair) | after_one_call(Noise(), stored_eps(pair)) * is_worked_out
        given = sources.noise | own
        if self._index.is_quantized:
            allowed = after_quantized_call(given, eps) & _MOST_ADDED + given
        else:
            allowed = after_one_call(given & self._budget, eps) | given * _CARRIED
            if eps == BFLOAT16_EPS and _has_even_error(pair, measured):
                allowed *= _IN_BFLOAT16
            allowed &= _MOST_ADDED + given
        allowed |= _CARRIED * Noise(worst=_channel_error(sources))
        widened = self._widened(allowed, pair, measured, sources)
        if not all(check.holds for check in checks_within(allowed, pair, measured)):
            self._budget |= Noise.seen_in(measured) & widened
        baseline = self._index.baseline
        # After an update or a tipped choice, the baseline has gone its own way.
        if not (entry.step or self._index.has_excuses) and (most := baseline.at_most(pair, eps)):
            widened &= most
        return widened | baseline.at_least(pair, eps)

    def _is_computed(self, pair: Pair) -> bool:
        """Whether a side made an input in its own, perhaps narrow, type."""
        for side, entry in zip(self._index.sides, pair.entries, strict=True):
            made = side.graph.maker(entry)
            recipe = side.graph.behind(made, ()) if made else []
            if any(x.operands and x.name not in MOVES and x.dtype == entry.dtype for x in recipe):
                return True
        return False

    def _widened(
        self, allowed: Noise, pair: Pair, measured: Measurement, sources: Sources
    ) -> Noise:
        """For code that is badly conditioned, or that was not seen."""
        eps = self._index.precisions.of(pair)
        # Estimating the gain reads tensors again, so it is left until it can matter.
        strain = max(check.strain for check in checks_within(allowed, pair, measured))
        if strain > _NEAR_THE_LIMIT and not sources.difference:
            magnified = allowed * conditioning.gain(pair, measured, sources)
            # One token of many may be their worst row, and the others still judge this code.
            is_one_row = measured.row_count == 1 and pair.reference.size < pair.reference.entry.size
            most = Noise.even(_MOST_MAGNIFIED.worst) if is_one_row else _MOST_MAGNIFIED
            allowed |= magnified if measured.elements < _FEW else magnified & most
            if eps == FLOAT32_EPS:
                allowed |= Noise(4, 8, 4) * conditioning.summation_error(pair, sources)
        is_kernel = sources.scope.call is not None and sources.scope.call.is_kernel
        return allowed | (after_one_kernel if is_kernel else after_many_calls)(eps) * sources.unseen

    def _has_outgrown(self, pair: Pair, measured: Measurement) -> bool:
        """What quantisation or a tipped choice put in is accounted for, short of all of it."""
        if pair.reference.entry.stage is not Stage.LOGITS or measured.elements < _FEW:
            return False
        if self._index.is_quantized:
            return measured.typical_row > UNRELATED
        budget = self._budget.typical
        return measured.typical_row > max(min(_MOST_BUDGETS * budget, _MOST_JUDGED), 2 * budget)

    def _setting_checks(self, pair: Pair) -> list[Check]:
        ours, theirs = pair.entries
        if ours.role is not Role.OUTPUT or ours.call is None or theirs.call is None:
            return []
        alignment = self._index.alignment
        calls = alignment.reference.calls[ours.call], alignment.candidate.calls[theirs.call]
        return [] if self._index.is_brief(pair) else list(self._settings.checks(*calls))


def _has_even_error(pair: Pair, measured: Measurement) -> bool:
    """One huge element can be most of a tensor's size, and its error is then no bias."""
    whole = measured.error_size * measured.elements**0.5
    return not pair.is_sketched and measured.max_abs <= _ONE_ELEMENT * whole


def _as_given(pair: Pair) -> Noise:
    """An input may come of long work in float32, as a spectrogram does, and is then rounded."""
    # A fingerprint is rounded once more, and its rows are short.
    again = Noise(2, 4, 2) if pair.reference.entry.fingerprint_of else Noise.even(1)
    return again * (after_many_calls(FLOAT32_EPS) | Noise.even(stored_eps(pair)))


def _bias_error(sources: Sources, measured: Measurement) -> float:
    """A bias's error goes into the output as it is, however small the output."""
    biases = (
        w for w in sources.weights if w.status is Status.PASS and w.entry.name.endswith("bias")
    )
    error = max((bias.measurement.error_size for bias in biases), default=0.0)
    return min(error / measured.size, 1.0) if measured.size else 0.0


def _channel_error(sources: Sources) -> float:
    """A row may be one channel, and have one gain. Adam moves a few gains the other way."""
    trained = (w for w in sources.weights if w.entry.step and w.entry.role is Role.PARAMETER)
    weights = [weight.measurement for weight in trained if weight.status is Status.PASS]
    shapes = (weight.entry.shape for weight in sources.weights)
    if not weights or any(math.prod(shape) != max(shape, default=1) for shape in shapes):
        return 0.0
    size = max(weight.size for weight in weights)
    return size and max(weight.max_abs for weight in weights) / size
