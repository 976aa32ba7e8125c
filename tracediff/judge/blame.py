"""Finds the code to blame: the innermost call whose inputs agree and whose results do not."""

from collections.abc import Sequence

import numpy as np

from tracediff.align.side import belongs_to_weight
from tracediff.judge import tuning
from tracediff.judge.dataflow import Dataflow
from tracediff.judge.history import History
from tracediff.judge.model import Divergence, Ruling
from tracediff.measure.engine import measure
from tracediff.measure.values import known_values, obstacle
from tracediff.measure.view import View
from tracediff.trace.model import CALL_GRADIENTS, Call, Entry, Role, Trace
from tracediff.trace.stages import Stage

LOSS = "loss"
"""The name that is blamed where the gradients show that a loss has the wrong weight."""
_OF_CALLS = (Role.INPUT, Role.OUTPUT, *CALL_GRADIENTS, Role.STRESS)
_OWN_WORK = (Role.OUTPUT, Role.INPUT_GRADIENT, Role.STRESS)


def divergence_at(ruling: Ruling, history: History, dataflow: Dataflow) -> Divergence:
    """The module or weight to blame for a pair that is the first on its way to differ."""
    (ref, cand), traces = ruling.pair.entries, history.alignment.traces
    if ref.role is Role.GRADIENT and _is_loss_misweighed(history, ref.step):
        return Divergence(ruling, LOSS, LOSS)
    if belongs_to_weight(ref):
        return Divergence(ruling, ref.path, cand.path, agreeing=_agreeing_causes(ruling, history))
    if ref.role not in _OF_CALLS or cand.role not in _OF_CALLS:
        return Divergence(ruling, ref.name, cand.name)
    origin = _origin_of_nan(ruling, history)
    in_hand = dataflow.frame_of(origin.pair).rulings
    agreeing = [r for r in in_hand if r.status.agrees and r.entry.id < origin.entry.id]
    if ref.role is Role.STRESS:
        agreeing = []  # They were given other values.
    makers = [
        _makers(trace, origin.pair.entries[side], [r.pair.entries[side] for r in agreeing])
        for side, trace in enumerate(traces)
    ]
    if not all(makers) or (ref.stage is Stage.LOSS and not makers[0][0].path):
        return Divergence(ruling, ref.name, cand.name)
    reference, candidate = _named(makers[0], makers[1])
    candidate = _kernel_behind(traces[1], origin.pair.candidate.entry) or candidate
    running = next(traces[1].lineage(origin.pair.candidate.entry.call))
    return Divergence(
        ruling,
        reference.path or reference.root,
        candidate.path or candidate.root,
        calls=(reference, candidate),
        agreeing=agreeing,
        source=running.source,
        origin=None if origin is ruling else origin,
    )


def _is_loss_misweighed(history: History, step: int) -> bool:
    """Whether all the gradients of a step with micro-batches are off by one factor."""
    traces = history.alignment.traces
    counts = (sum((e.role, e.step) == (Role.LOSS, step) for e in trace) for trace in traces)
    if max(counts) < 2 or any(trace.ranks > 1 for trace in traces):
        return False
    gradients = [
        measured
        for pair, measured in history.measured.items()
        if (pair.reference.entry.role, pair.reference.entry.step) == (Role.GRADIENT, step)
        if len(pair.reference.shape) > 1 and measured.reference_size
    ]
    factors = [m.candidate_size / m.reference_size for m in gradients]
    spread = tuning.MOST_FACTOR_SPREAD
    is_parallel = all((m.cosine or 0) > 1 - (2 * spread) ** 2 for m in gradients)
    is_one = len(factors) > 1 and max(factors) < (1 + spread) * min(factors)
    return is_parallel and is_one and abs(factors[0] - 1) > tuning.LEAST_LOSS_FACTOR


def _agreeing_causes(ruling: Ruling, history: History) -> list[Ruling]:
    """What went into a weight's value and agrees: its last value, its gradient and its state."""
    entry, earlier = ruling.entry, history.of_weight(ruling.pair, *Stage)
    step = entry.step - 1 if entry.stage is Stage.PARAMETERS else entry.step
    values = [r for r in earlier if r.entry.stage is Stage.PARAMETERS and r.entry.step < step]
    return [r for r in earlier if r.status.agrees and (r.entry.step == step or [r] == values[-1:])]


def _origin_of_nan(ruling: Ruling, history: History) -> Ruling:
    """The first tensor with a NaN at a padded position, if that has leaked; else the ruling."""
    if ruling.pair.keep is None or not ruling.measurement.candidate_nans:
        return ruling
    earlier = history.of_stage(ruling.entry.step, Stage.ACTIVATIONS)
    masked = (r for r in earlier if r.measurement.masked and r.entry.role in _OF_CALLS)
    return next(filter(_has_nan_in_candidate_only, masked), ruling)


def _makers(trace: Trace, entry: Entry, agreeing: Sequence[Entry]) -> list[Call]:
    """The calls, innermost first, that hold both a tensor and the last one that agreed before it.

    An input, or the gradient of an output, is the work of the caller's own code.
    """
    calls = list(trace.lineage(entry.call))[0 if entry.role in _OWN_WORK else 1 :]
    # The two sides may work in different orders. What a port computes ahead has its own code.
    latest = max(agreeing, key=lambda other: other.id, default=None)
    if latest is None or latest.id > entry.id or entry.role is not Role.INPUT:
        return calls
    around = set(trace.lineage(latest.call))
    return [call for call in calls if call in around] or calls


def _kernel_behind(trace: Trace, entry: Entry) -> Call | None:
    """The kernel whose result a module only hands back, perhaps in another type."""
    if entry.role is not Role.OUTPUT or entry.call is None:
        return None
    inside = [call for call in trace.calls.values() if call.parent == entry.call]
    if len(inside) != 1 or not inside[0].is_kernel:
        return None
    for result in trace.tensors_of(inside[0], Role.OUTPUT):
        views = View(result), View(entry)
        if result.shape == entry.shape and not (obstacle(*views) or measure(*views).outside):
            return inside[0]
    return None


def _named(ref: Sequence[Call], cand: Sequence[Call]) -> tuple[Call, Call]:
    """Each side's innermost call that has a name. One that has none is its caller's function."""
    if ref[0].is_anonymous != cand[0].is_anonymous and len(ref) > 1 and len(cand) > 1:
        ref, cand = ref[1:], cand[1:]
    reference, candidate = (
        next((call for call in calls if not call.is_anonymous), calls[-1]) for calls in (ref, cand)
    )
    return reference, candidate


def _has_nan_in_candidate_only(ruling: Ruling) -> bool:
    ref, cand = (bool(np.isnan(known_values(view)[0]).any()) for view in ruling.pair.views)
    return cand and not ref
