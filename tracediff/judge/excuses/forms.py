"""Excuses the same mathematics in another form: of a weight, a loss, a momentum or a setting.

Each needs an exact transform between the two forms, or a consumer of the value that agrees.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from tracediff.align.model import (
    SIDES,
    Alignment,
    Pair,
    PairKind,
    SideName,
    UnpairedKind,
    weight_key,
)
from tracediff.align.side import owner_key, owner_of
from tracediff.judge import tuning
from tracediff.judge.context import PairContext
from tracediff.judge.history import History, remembered
from tracediff.judge.model import Excuse, Reason, Ruling, Status, Unit
from tracediff.judge.noise.allowance import Allowance, scale_error
from tracediff.judge.noise.drift import error_once_divided, losses_in_step
from tracediff.judge.noise.precision import is_low, stored_eps
from tracediff.judge.noise.rounding import after_whole_model
from tracediff.judge.quantized.formats import allowed_by_format
from tracediff.measure.engine import measure
from tracediff.measure.values import obstacle, some_values
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array, HostTensor, dtype_named
from tracediff.trace.model import Entry, Role
from tracediff.trace.operations import Graph
from tracediff.trace.stages import Stage

_SCALED = (Role.LOSS, Role.GRADIENT, Role.OUTPUT_GRADIENT, Role.INPUT_GRADIENT)


# Weights


def folded_norm(context: PairContext, allowance: Allowance) -> Excuse | None:
    """A weight that has just the values that folding the next batch norm into it gives."""
    if (error := context.history.alignment.folded.get(context.entry)) is None:
        return None
    allowed = (
        tuning.LOADING_GAIN * stored_eps(context.pair) + allowed_by_format(context.pair).typical
    )
    return Excuse.of_whole(Reason.FOLDED_NORM, context.entry) if error <= allowed else None


def weight_in_other_form(context: PairContext, allowance: Allowance) -> Excuse | None:
    """A weight that is stored in another form, such as `1 + w`, if its first results agree."""
    pair, history, error = context.pair, context.history, context.measured.typical_row
    if not pair.is_measurable or error < tuning.LEAST_FORM_ERROR:
        return None
    if pair.candidate.entry.fed:
        return None  # What agrees was computed from the reference's weight.
    if context.entry in history.alignment.folded:
        return None  # Its form is known, and its values do not fit that.
    results, reason = list(_first_results(pair, history)), None
    is_gross = error >= tuning.LEAST_FUNCTION_ERROR
    if not results:
        if is_gross and _hides_all_logits(history) and _is_monotonic(pair):
            reason = Reason.UNSEEN_FORM
    elif all(_owes_nothing_to_weight(result, error, history) for result in results):
        if (is_gross and _is_monotonic(pair)) or _may_hold_another(pair, history):
            reason = Reason.OTHER_FORM
    # What is computed from it is still judged, so a fault cannot pass this way.
    elif _has_wrong_input(results[0], history) and _may_hold_another(pair, history):
        reason = Reason.FORM_AFTER_DIFFERENCE
    return Excuse.of_whole(reason, context.entry) if reason else None


def unchanged_weight(context: PairContext, allowance: Allowance) -> Excuse | None:
    """A weight keeps its excuse for as long as neither side changes it."""
    return _extended(context.earlier, context.entry)


def _extended(earlier: Ruling, entry: Entry) -> Excuse | None:
    excuse = earlier.excuse
    return excuse and excuse.replace(unit=Unit.STEPS, indices=(entry.step,))


def _first_results(weight: Pair, history: History) -> Iterator[Pair]:
    """The outputs of the innermost compared call around each use of a weight."""
    side, entry = history.reference, weight.reference.entry
    user = side.user_of(weight_key(entry))
    uses = [call for call in side.calls_of[user] if call.step == entry.step] if user else []
    for use in uses:
        outputs = (history.of_call(call.id, Role.OUTPUT) for call in side.trace.lineage(use.id))
        yield from next(filter(None, outputs), ())


def _main_input(result: Pair, history: History) -> Pair | None:
    return next(iter(history.of_call(result.reference.entry.call, Role.INPUT)), None)


def _owes_nothing_to_weight(result: Pair, weight_error: float, history: History) -> bool:
    """Whether a result has only rounding, or no more error than its input explains."""
    rounding = after_whole_model(history.precisions.of(result)).limit.typical
    rounding = min(rounding, tuning.MOST_OF_WEIGHT_ERROR * weight_error)
    given, found = _main_input(result, history), history.measured[result]
    inherited = history.measured[given].typical_row if given and given.is_measurable else 0.0
    is_carried = found.typical_row < tuning.CARRIED_ON.typical * inherited
    return result.is_measurable and (found.worst_row <= rounding or is_carried)


def _has_wrong_input(result: Pair, history: History) -> bool:
    """Whether a result's input is off by twice the root of eps, far beyond any rounding."""
    if (given := _main_input(result, history)) is None:
        return False
    return history.measured[given].typical_row > 2 * math.sqrt(history.precisions.of(given))


@remembered
def _hides_all_logits(history: History) -> bool:
    """Whether activations are judged, but no logits can be measured."""
    logits = [p for p in history.alignment.pairs if p.reference.entry.stage is Stage.LOGITS]
    are_hidden = bool(logits) and all(
        p.is_measurable and obstacle(*p.views, p.keep) for p in logits
    )
    stages = (pair.reference.entry.stage for pair in history.measured)
    return are_hidden and Stage.ACTIVATIONS in stages


def _may_hold_another(pair: Pair, history: History) -> bool:
    """Whether a weight nearby lacks a partner, even in part, and so may be folded into this one.

    Not after a weight that is still random, since this one may then not be loaded either.
    """
    wrong = (r.pair for r in history.differences if r.entry.stage is Stage.PARAMETERS)
    if any(history.sides[1].graph.is_drawn(weight.candidate.entry) for weight in wrong):
        return False
    alignment = history.alignment
    owners = list(map(owner_of, pair.entries))
    around = {side: owner_key(owner)[1] for side, owner in zip(SIDES, owners, strict=True)}
    covered: Counter[Entry] = Counter()
    for view in (view for weight in alignment.weights for view in weight.views):
        if owner_of(view.entry) in owners:
            covered[view.entry] += view.size
    return any(size < entry.size for entry, size in covered.items()) or any(
        item.entry.role is Role.PARAMETER
        and item.entry.path.startswith(around[item.side])
        and item.kind is not UnpairedKind.TIED
        for item in alignment.unpaired
    )


def _is_monotonic(pair: Pair) -> bool:
    """Whether one side is a rising or a falling function of the other."""
    size = pair.reference.size
    positions = np.linspace(0, size - 1, min(size, tuning.MOST_VALUES_FOR_FORM), dtype=int)
    ref, cand = (side.real.astype(np.float64) for side in some_values(positions, *pair.views))
    if not (np.ptp(ref) and np.ptp(cand)):
        return bool(np.ptp(ref) == np.ptp(cand))
    steps = np.diff(cand[np.argsort(ref)])
    slack = 2 * stored_eps(pair) * np.abs(cand).max()
    return bool((steps >= -slack).all() or (steps <= slack).all())


# Losses


def divided_loss(context: PairContext, allowance: Allowance) -> Excuse | None:
    """Over n micro-batches, one side may divide each loss by n and the other the gradients."""
    measured, allowed = context.measured, allowance.limit.typical
    count = losses_in_step(context.history).get(context.entry.step, 0)
    if count < 2 or (measured.cosine or 0) <= 0 or not _have_like_gradients(context.history):
        return None
    is_divided = error_once_divided(measured, count) <= allowed < measured.relative_error
    return Excuse.of_whole(Reason.DIVIDED_LOSS, context.entry) if is_divided else None


@remembered
def _have_like_gradients(history: History) -> bool:
    """Whether the gradients that were recorded have about the same norms on both sides."""
    gradients = (m for p, m in history.measured.items() if p.reference.entry.role is Role.GRADIENT)
    scales = list(map(scale_error, gradients))
    return bool(scales) and median(scales) < tuning.MOST_GRADIENT_GAP_IF_DIVIDED


def unlike_loss_totals(alignment: Alignment) -> dict[Pair, Excuse]:
    """The totals of micro-batches' losses, if the first step's show that they are not alike.

    A side may divide by its tokens afterwards, so that neither a sum nor a mean fits. The
    gradients then answer for the losses.
    """
    totals = [pair for pair in alignment.pairs if pair.kind is PairKind.LOSS_TOTALS]
    if not totals:
        return {}
    logits = (e for trace in alignment.traces for e in trace if e.stage is Stage.LOGITS)
    rounding = max([tuning.LEAST_LOSS_TOTAL_ERROR, *(2 * dtype_named(e.dtype).eps for e in logits)])
    if math.isclose(*(float(view.read().real) for view in totals[0].views), rel_tol=rounding):
        return {}
    return {pair: Excuse.of_whole(Reason.OTHER_TOTAL, pair.reference.entry) for pair in totals}


def without_loss_scale(
    pairs: Sequence[Pair], alignment: Alignment
) -> tuple[Sequence[Pair], Excuse | None]:
    """The pairs without a power of two that a side puts on its loss, and the excuse for that.

    float16 training does so by hand against underflow. If it is never taken off the gradients
    again, the updates still fail.
    """
    losses = [p for p in pairs if all(e.role is Role.LOSS and e.size == 1 for e in p.entries)]
    for number, side in enumerate(SIDES) if losses else ():
        factor = _factor(losses[0], number)
        if factor < tuning.LEAST_LOSS_SCALE:
            continue
        maker = Graph(alignment.traces[number]).maker(losses[0].entries[number])
        if maker is not None and maker.name == "mul" and _is_undone(pairs, factor):
            scales = {pair.reference.entry.step: _factor(pair, number) for pair in losses}
            excuse = Excuse.of(Reason.LOSS_SCALE, Unit.STEPS, scales, side=side, factor=factor)
            return [_unscaled(pair, side, scales) for pair in pairs], excuse
    return pairs, None


def _factor(losses: Pair, side: int) -> float:
    """The power of two nearest to a side's loss over the other's. It may change with each step."""
    own, other = (abs(losses.views[n].read().item()) for n in (side, 1 - side))
    is_known = 0 < other < own < math.inf
    return 2.0 ** round(math.log2(own) - math.log2(other)) if is_known else 1.0


def _is_undone(pairs: Sequence[Pair], factor: float) -> bool:
    """Whether updates are judged, and no optimizer's state has the factor."""
    states = (p for p in pairs if p.reference.entry.role is Role.STATE and p.reference.size > 1)
    if state := next((p for p in states if p.is_measurable and not p.is_sampled), None):
        measured = measure(*state.views)
        small, large = sorted((measured.reference_size, measured.candidate_size))
        if large > math.sqrt(factor) * small:
            return False
    updates = (p.reference.entry for p in pairs if p.reference.entry.stage is Stage.UPDATES)
    return any(entry.role is Role.PARAMETER for entry in updates)


def _unscaled(pair: Pair, side: SideName, scales: Mapping[int, float]) -> Pair:
    entry, layout = (view := getattr(pair, side)).entry, view.layout
    if entry.role not in _SCALED or entry.absent or pair.is_sampled or entry.step not in scales:
        return pair
    data = _Divided(entry, scales[entry.step])
    unscaled = entry.replace(data=data, dtype=data.dtype, checksum=None)
    return pair.replace(**{side: View(unscaled, layout)})


@dataclass(frozen=True, eq=False)
class _Divided:
    """The values of another entry, over a divisor."""

    source: Entry
    divisor: float

    @property
    def dtype(self) -> str:
        """At least float32, since float16 would underflow, which is what the scale was for."""
        return "float32" if self.source.dtype == "float16" else self.source.dtype

    def bits(self) -> Array:
        values = self.source.read().astype(self.dtype)
        return HostTensor.of(np.asarray(values / self.divisor).astype(self.dtype)).bits

    def verify(self) -> None:
        """Nothing, as reading the source checks it."""


# Optimizers


def scaled_momentum(context: PairContext, allowance: Allowance) -> Excuse | None:
    """A momentum that one side keeps multiplied by the learning rate."""
    measured, entry, allowed = context.measured, context.entry, allowance.limit.typical
    if entry.slot != "momentum" or measured.cosine is None or measured.relative_error <= allowed:
        return None
    if (rates := context.history.learning_rates(context.pair, entry.step)) is None:
        return None
    small, large = sorted([measured.reference_size, measured.candidate_size])
    is_parallel = 1 - abs(measured.cosine) <= allowed**2
    is_scaled = is_parallel and math.isclose(small / large, rates[0], rel_tol=allowed)
    return Excuse.of_whole(Reason.SCALED_MOMENTUM, entry) if is_scaled else None


def compensated_setting(context: PairContext, allowance: Allowance) -> Excuse | None:
    """An optimizer's setting that a side makes up for in its own code, since the updates agree.

    The first step in which it differs decides for the later ones, whose updates may not be kept.
    """
    entry = context.entry
    settings = (r for r in context.history.rulings if r.entry.role is Role.SETTING)
    if first := next((ruling for ruling in settings if ruling.entry.name == entry.name), None):
        return _extended(first, entry)
    is_made_up_for = not context.difference and _would_have_shown(context)
    return Excuse.of_whole(Reason.COMPENSATED_SETTING, entry) if is_made_up_for else None


def _would_have_shown(context: PairContext) -> bool:
    """Whether this step's updates, which agree, were exact enough to show a setting's effect."""
    entry, history, measured = context.entry, context.history, context.measured
    updates = [
        ruling
        for ruling in history.of_stage(entry.step, Stage.UPDATES)
        if ruling.entry.role is Role.PARAMETER and ruling.status is Status.PASS
        if not ruling.entry.optional
    ]
    rates = updates and history.learning_rates(updates[0].pair, entry.step)
    eps = max((stored_eps(ruling.pair) for ruling in updates), default=1.0)
    if not rates or is_low(eps):
        return False
    visible = tuning.LEAST_VISIBLE_ROUNDINGS * eps
    if entry.name == "weight_decay":  # Only where a side has none: it may decay by hand.
        is_by_hand = not (measured.reference_size and measured.candidate_size)
        return is_by_hand and rates[0] * measured.error_size > visible
    if entry.name == "lr":
        return measured.relative_error > tuning.LEAST_VISIBLE_RATE and measured.error_size > visible
    return entry.name in ("bias_correction", "maximize") and bool(rates[0])
