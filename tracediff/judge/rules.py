"""The rule for each kind of value, and the one function that applies a rule to a pair.

A pair gets an allowance from a `NoiseSource`, and its rule's checks hold it to that. If one fails,
the rule's excuses are tried in order. To add an excuse, give it a `Reason`, write its function in
`excuses/`, list that in `RULES`, and put its words in `report/content/wording.py`.

A quantised pair has its own rule, in `quantized/rules.py`. Excuses that change which values are
compared, as for a scaled loss or another boundary, are applied before any rule.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tracediff.config.tolerances import Tolerance
from tracediff.frozen import Frozen
from tracediff.judge import checks, kernels, settings
from tracediff.judge.context import PairContext, ValueKind
from tracediff.judge.doubts import doubt_about, tipped_as_measured
from tracediff.judge.excuses import experts, forms, gradients, results, ties
from tracediff.judge.excuses.draws import draw_before
from tracediff.judge.inner_values import inner_difference
from tracediff.judge.model import Check, Doubt, Excuse, Problem, Quantity, Reason, Ruling, Status
from tracediff.judge.noise import drift, forward
from tracediff.judge.noise.allowance import Allowance, TermName, scale_error
from tracediff.judge.noise.measured import value_key
from tracediff.judge.noise.rounding import after_whole_model
from tracediff.judge.noise.sources import NoiseSource
from tracediff.judge.quantized import rules as quantized
from tracediff.judge.quantized.formats import QuantizedPair, is_quantized
from tracediff.judge.updates import update_checks
from tracediff.trace.model import Role
from tracediff.trace.stages import Stage

_OF_A_MODULE = (Quantity.EPS, Quantity.DROPOUT)
_SETTLED_BY_REPLAY = (Doubt.TIPPED_CHOICE, Doubt.ESTIMATE, Doubt.DRIFT)


@dataclass(frozen=True)
class Rule:
    """How one kind of value is judged."""

    checks: Callable[[PairContext, Allowance], Sequence[Check]]
    excuses: Sequence[Callable[[PairContext, Allowance], Excuse | None]] = ()
    """Each must itself find that the rows or elements which it does not name agree."""
    may_be_drawn: bool = False
    """Whether a random draw on the way makes a difference inconclusive."""
    too_noisy: Callable[[Ruling, PairContext], Problem | None] | None = None
    """Says why a pass proves nothing, if it does not."""


def _by_rows(context: PairContext, allowance: Allowance) -> list[Check]:
    return checks.row_checks(allowance, context.pair, context.measured)


def _by_rows_and_settings(context: PairContext, allowance: Allowance) -> list[Check]:
    return [*_by_rows(context, allowance), *settings.module_checks(context)]


def _by_rows_and_channels(context: PairContext, allowance: Allowance) -> list[Check]:
    beside_outliers = checks.outlier_checks(allowance, context.pair, context.measured)
    return [*_by_rows(context, allowance), *beside_outliers]


def _by_rows_or_size(context: PairContext, allowance: Allowance) -> list[Check]:
    if forward.has_only_its_size(context):
        return [Check.within(allowance, Quantity.SIZE, scale_error(context.measured))]
    return _by_rows(context, allowance)


def _as_a_whole(context: PairContext, allowance: Allowance) -> list[Check]:
    return [Check.within(allowance, Quantity.ERROR, context.measured.relative_error)]


def _as_a_whole_and_by_scale(context: PairContext, allowance: Allowance) -> list[Check]:
    return [*_as_a_whole(context, allowance), *checks.scale_checks(allowance, context.measured)]


def _as_a_gradient(context: PairContext, allowance: Allowance) -> list[Check]:
    measured = context.measured
    if not measured.size or (measured.reference_size and measured.candidate_size):
        return _as_a_whole_and_by_scale(context, allowance)
    side = "candidate" if measured.reference_size else "reference"
    is_absent = getattr(context.pair, side).entry.absent
    lacking = Check.failed(Quantity.ABSENT_GRADIENT, side=side, is_absent=is_absent)
    return [lacking, *_as_a_whole(context, allowance)]


def _by_drift(context: PairContext, allowance: Allowance) -> list[Check]:
    return [Check.within(allowance, Quantity.DRIFT, context.measured.relative_error)]


def _by_drift_in_rows(context: PairContext, allowance: Allowance) -> list[Check]:
    worst = Check.within(allowance, Quantity.WORST_ROW, context.measured.worst_row)
    return [Check.within(allowance, Quantity.DRIFT, context.measured.typical_row), worst]


def _as_a_setting(context: PairContext, allowance: Allowance) -> list[Check]:
    return [settings.optimizer_setting_check(context.pair)]


def _as_before(context: PairContext, allowance: Allowance) -> Sequence[Check]:
    return context.earlier.checks


_TIPPED_CHOICES = (
    experts.by_recorded_choices,
    experts.by_router_scores,
    ties.tipped_indices,
    ties.tipped_steps,
    tipped_as_measured,
)
RULES: Mapping[ValueKind, Rule] = {
    ValueKind.FORWARD: Rule(
        _by_rows_and_settings,
        [*_TIPPED_CHOICES, kernels.within_floor],
        may_be_drawn=True,
        too_noisy=forward.too_noisy,
    ),
    ValueKind.BRIEF: Rule(_by_rows, _TIPPED_CHOICES, may_be_drawn=True),
    ValueKind.STRESS: Rule(_by_rows_or_size),
    ValueKind.NAMED: Rule(_by_rows_and_channels, may_be_drawn=True),
    ValueKind.RESULT: Rule(_as_a_whole, [ties.tipped_result, results.zero_result]),
    ValueKind.LOSS: Rule(
        _as_a_whole, [forms.divided_loss], may_be_drawn=True, too_noisy=drift.too_noisy
    ),
    ValueKind.GRADIENT: Rule(_as_a_gradient, [gradients.zero_gradient, gradients.unused_gradient]),
    ValueKind.KERNEL_GRADIENT: Rule(
        kernels.gradient_checks, [kernels.within_floor, kernels.zero_gradient]
    ),
    ValueKind.NAMED_GRADIENT: Rule(_as_a_whole, [gradients.zero_named_gradient]),
    ValueKind.STATE: Rule(
        _as_a_whole_and_by_scale, [forms.scaled_momentum, gradients.state_of_zero_gradient]
    ),
    ValueKind.SETTING: Rule(_as_a_setting, [forms.compensated_setting]),
    ValueKind.LOADED: Rule(_by_rows, [forms.folded_norm, forms.weight_in_other_form]),
    ValueKind.UNCHANGED: Rule(_as_before, [forms.unchanged_weight]),
    ValueKind.UPDATE: Rule(update_checks, [gradients.update_by_zero_gradient]),
    ValueKind.STATISTIC: Rule(_as_a_whole),
    ValueKind.DRIFTED: Rule(_by_drift),
    ValueKind.SAMPLED_UPDATE: Rule(_by_drift_in_rows),
}


class _Findings(Frozen, frozen=True):
    """A pair's checks, and the excuse that it has if one of them fails."""

    checks: Sequence[Check]
    excuse: Excuse | None = None

    @property
    def hold(self) -> bool:
        return all(check.holds for check in self.checks)


def rule_on(context: PairContext, noise: NoiseSource) -> Ruling:
    """Judge one pair. This reads the rulings before it, and changes nothing."""
    pair, measured, tolerance = context.pair, context.measured, context.tolerance
    if is_quantized(pair) and QuantizedPair.of(pair):  # Its parts have answered to these.
        tolerance = replace(tolerance, exact=False, mismatch_fraction=None)
    disputes = list(checks.replica_checks(pair, tolerance))
    if blatant := checks.blatant_fault(pair, measured, tolerance):
        excuse = results.unproven(context)
        status = Status.EXCUSED if excuse else Status.after(context.difference)
        found_checks = [blatant, *disputes]
        return Ruling(
            pair, measured, status, found_checks, tolerance, excuse=excuse, eps=context.eps
        )
    estimated = _against_allowance(context, _with_lost_digits(context, noise.allowance(context)))
    found = _with_disputes(_against_exact_limits(context, tolerance, estimated), disputes)
    ruling = Ruling(
        pair,
        measured,
        Status.PASS,
        found.checks,
        tolerance,
        estimated.hold,
        eps=context.eps,
        noise=context.noise,
        is_replayed=context.is_replayed,
    )
    ratio = context.history.inaccurate and context.history.inaccurate.get(value_key(context.entry))
    if ratio and not tolerance.is_explicit:
        return ruling.replace(status=Status.after(context.difference), checks=[ratio])
    if not found.hold:
        return _differing(ruling, context, found.excuse)
    if tolerance.is_explicit:
        return ruling
    if inner := inner_difference(context):
        ruling = ruling.replace(checks=[*found.checks, inner.check], inner=inner.operations)
        return _differing(ruling, context, found.excuse)
    # An allowance for drift can take in a fault's effects, so after one only rounding passes.
    if context.difference and not found.excuse and not _is_only_rounding(context):
        return ruling.replace(status=Status.after(context.difference))
    too_noisy = None if context.is_replayed else RULES[context.kind].too_noisy
    return ruling.replace(too_noisy=too_noisy(ruling, context)) if too_noisy else ruling


def _against_allowance(context: PairContext, allowance: Allowance) -> _Findings:
    """The checks of a pair's rule and, if it may need one, the first of its excuses that holds."""
    pair, measured, rule = context.pair, context.measured, RULES[context.kind]
    found = _Findings(rule.checks(context, allowance))
    differs = measured.outside if checks.is_discrete(pair) else not found.hold
    # An excuse is about values, so none covers a module's setting.
    if (differs or context.difference) and not any(
        c.quantity in _OF_A_MODULE for c in found.checks
    ):
        excuses = (find(context, allowance) for find in rule.excuses)
        found = found.replace(excuse=next(filter(None, excuses), None))
    if context.kind is ValueKind.UNCHANGED:
        return found  # Its checks already allow for its format and its summary.
    is_folded = found.excuse is not None and found.excuse.reason is Reason.FOLDED_NORM
    if is_quantized(pair) and pair.is_measurable and measured.error_size and not is_folded:
        found = _Findings(*quantized.decoded_checks(context, found.checks))
    return found.replace(checks=checks.with_margin(found.checks, measured))


def _against_exact_limits(
    context: PairContext, tolerance: Tolerance, estimated: _Findings
) -> _Findings:
    """What replaces the allowance: equality for integers, or a tolerance, which no excuse bends."""
    pair, measured = context.pair, context.measured
    if checks.is_discrete(pair):
        excuse = None if tolerance.is_explicit else estimated.excuse
        return _Findings([checks.discrete_check(pair, measured, tolerance)], excuse)
    if not tolerance.is_explicit:
        return estimated
    given = checks.with_margin([*checks.explicit_checks(pair, measured, tolerance)], measured)
    # A relative tolerance on a weight would hide its far smaller update, so it holds for that too.
    relative = tolerance.rel_l2 or (None if tolerance.atol else tolerance.rtol)
    is_suspect = context.kind is ValueKind.UPDATE and not (estimated.hold or estimated.excuse)
    if relative and is_suspect and (error := estimated.checks[0].error):
        given.append(Check(Quantity.UPDATE_ERROR, error, relative))
    return _Findings(given)


def _with_disputes(found: _Findings, disputes: Sequence[Check]) -> _Findings:
    """With the checks of replicas that disagree. Only values that are all noise may do so."""
    if not disputes:
        return found
    is_noise = found.excuse is not None and found.excuse.reason is Reason.ZERO_GRADIENT
    return _Findings([*found.checks, *disputes], found.excuse if is_noise else None)


def _differing(ruling: Ruling, context: PairContext, excuse: Excuse | None) -> Ruling:
    """The ruling on a pair that fails a check: excused, inherited, inconclusive, or a fault."""
    if excuse := excuse or results.unproven(context):
        return ruling.replace(status=Status.EXCUSED, excuse=excuse)
    earlier = context.difference
    # Gradients do not follow from each other, so a doubt about one hides no fault in the next.
    is_beside = context.kind is ValueKind.GRADIENT and _is_doubt_in_gradient(earlier, context)
    if earlier and not is_beside:
        return ruling.replace(status=Status.after(earlier))
    draw = draw_before(context) if RULES[context.kind].may_be_drawn else None
    doubt = None if draw else doubt_about(ruling, context)
    if not (draw or doubt):
        return ruling.replace(status=Status.FAIL)
    # One seed draws other numbers in another type. A loss of precision needs noise to be judged.
    is_settled = draw or doubt in _SETTLED_BY_REPLAY or bool(context.history.noise)
    if context.is_replayed and is_settled:
        excuse = Excuse.of_whole(Reason.REPLAYED, context.entry)
        return ruling.replace(status=Status.EXCUSED, excuse=excuse)
    return ruling.replace(status=Status.INCONCLUSIVE, draw=draw, doubt=doubt)


def _is_doubt_in_gradient(earlier: Ruling | None, context: PairContext) -> bool:
    if earlier is None or earlier.doubt is None:
        return False
    return (earlier.entry.stage, earlier.entry.step) == (Stage.GRADIENTS, context.entry.step)


def _is_only_rounding(context: PairContext) -> bool:
    return context.measured.typical_row <= after_whole_model(context.eps).limit.typical


def _with_lost_digits(context: PairContext, allowance: Allowance) -> Allowance:
    """Of a tensor that was dumped as text."""
    lost = max(entry.resolution * (entry.role is Role.NAMED) for entry in context.pair.entries)
    return (
        allowance.plus(TermName.DIGITS, lost / (context.measured.size or 1)) if lost else allowance
    )
