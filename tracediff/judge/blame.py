"""Finds the code to blame: the innermost call whose inputs agree and whose results do not."""

from collections.abc import Sequence

import numpy as np

from tracediff.align.side import belongs_to_weight
from tracediff.judge.model import Divergence, Ruling
from tracediff.judge.propagation import ErrorPropagation
from tracediff.judge.ruling_index import RulingIndex
from tracediff.measure.engine import measure
from tracediff.measure.sketches.frames import obstacle
from tracediff.measure.sketches.samples import known_values
from tracediff.measure.view import View
from tracediff.trace.model import Call, Entry, Role, Trace
from tracediff.trace.stages import Stage

LOSS = "loss"
_SAME_FACTOR = 0.02
_OF_CALLS = (Role.INPUT, Role.OUTPUT, Role.OUTPUT_GRADIENT, Role.STRESS)


class Blame:
    def __init__(self, index: RulingIndex, propagation: ErrorPropagation) -> None:
        self._index = index
        self._propagation = propagation
        self._traces = index.alignment.reference, index.alignment.candidate

    def divergence(self, ruling: Ruling) -> Divergence:
        ours, theirs = ruling.pair.entries
        if ours.role is Role.GRADIENT and self._is_loss_misweighed(ruling):
            return Divergence(ruling, LOSS, LOSS)
        if belongs_to_weight(ours):
            return Divergence(ruling, ours.path, theirs.path, agreeing=self._causes(ruling))
        if ours.role not in _OF_CALLS or theirs.role not in _OF_CALLS:
            return Divergence(ruling, ours.name, theirs.name)
        origin = self._origin_of_nan(ruling)
        scope = self._propagation.scope_of(origin.pair)
        agreeing = [r for r in scope.rulings if r.status.agrees and r.entry.id < origin.entry.id]
        if ours.role is Role.STRESS:
            agreeing = []  # They were given other values.
        makers = [
            _makers(trace, origin.pair.entries[side], [r.pair.entries[side] for r in agreeing])
            for side, trace in enumerate(self._traces)
        ]
        if not all(makers) or (ours.stage is Stage.LOSS and not makers[0][0].path):
            return Divergence(ruling, ours.name, theirs.name)
        reference, candidate = _named(makers[0], makers[1])
        candidate = _kernel_behind(self._traces[1], origin.pair.candidate.entry) or candidate
        running = next(self._traces[1].lineage(origin.pair.candidate.entry.call))
        return Divergence(
            ruling,
            reference.path or reference.root,
            candidate.path or candidate.root,
            calls=(reference, candidate),
            agreeing=agreeing,
            source=running.source,
            origin=None if origin is ruling else origin,
        )

    def _is_loss_misweighed(self, ruling: Ruling) -> bool:
        """Whether all the gradients of a step with micro-batches are off by one factor."""
        step = ruling.entry.step
        counts = (sum((e.role, e.step) == (Role.LOSS, step) for e in t) for t in self._traces)
        if max(counts) < 2 or any(trace.ranks > 1 for trace in self._traces):
            return False
        gradients = [
            measured
            for pair, measured in self._index.measured.items()
            if (pair.reference.entry.role, pair.reference.entry.step) == (Role.GRADIENT, step)
            if len(pair.reference.shape) > 1 and measured.reference_size
        ]
        factors = [m.candidate_size / m.reference_size for m in gradients]
        is_parallel = all((m.cosine or 0) > 1 - _SAME_FACTOR**2 * 4 for m in gradients)
        is_one = len(factors) > 1 and max(factors) < (1 + _SAME_FACTOR) * min(factors)
        return is_parallel and is_one and abs(factors[0] - 1) > 5 * _SAME_FACTOR

    def _causes(self, ruling: Ruling) -> list[Ruling]:
        earlier = self._index.of_weight(ruling.pair, *Stage)
        step = ruling.entry.step - (ruling.entry.stage is Stage.PARAMETERS)
        values = [r for r in earlier if r.entry.stage is Stage.PARAMETERS and r.entry.step < step]
        return [
            r for r in earlier if r.status.agrees and (r.entry.step == step or [r] == values[-1:])
        ]

    def _origin_of_nan(self, ruling: Ruling) -> Ruling:
        """A NaN at a padded position is harmless until it leaks. Then its maker is to blame."""
        if ruling.pair.keep is None or not ruling.measurement.candidate_nans:
            return ruling
        earlier = self._index.of_stage(ruling.entry.step, Stage.ACTIVATIONS)
        masked = (r for r in earlier if r.measurement.masked and r.entry.role in _OF_CALLS)
        return next(filter(_has_nan_in_candidate_only, masked), ruling)


def _makers(trace: Trace, entry: Entry, agreeing: Sequence[Entry]) -> list[Call]:
    """The calls, innermost first, that hold both a tensor and the last one that agreed before it.

    An input, or the gradient of an output, is the work of the caller's own code.
    """
    calls = list(trace.lineage(entry.call))[0 if entry.role in (Role.OUTPUT, Role.STRESS) else 1 :]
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


def _named(ours: Sequence[Call], theirs: Sequence[Call]) -> tuple[Call, Call]:
    """A module that is no attribute of its model stands for a function of the one that calls it."""
    if ours[0].is_anonymous != theirs[0].is_anonymous and len(ours) > 1 and len(theirs) > 1:
        ours, theirs = ours[1:], theirs[1:]
    reference, candidate = (
        next((call for call in calls if not call.is_anonymous), calls[-1])
        for calls in (ours, theirs)
    )
    return reference, candidate


def _has_nan_in_candidate_only(ruling: Ruling) -> bool:
    views = ruling.pair.reference, ruling.pair.candidate
    ours, theirs = (bool(np.isnan(known_values(view)[0]).any()) for view in views)
    return theirs and not ours
