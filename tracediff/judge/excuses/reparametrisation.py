"""Excuses a weight that a port stores in another form, such as with a batch norm folded in."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from tracediff.align.model import Alignment, Pair, weight_key
from tracediff.align.side import owner_key
from tracediff.judge.rounding.noise import after_many_calls
from tracediff.judge.rounding.precision import stored_eps
from tracediff.judge.ruling_index import RulingIndex
from tracediff.judge.sketched import UNSEEN_FORM, beyond_sketches
from tracediff.measure.gathering import elements_at
from tracediff.measure.measurement import Measurement
from tracediff.measure.sketches.samples import known_values
from tracediff.trace.model import Entry, Role
from tracediff.trace.stages import Stage

STORED_DIFFERENTLY = "it is stored in another form, and what is computed from it agrees"
FOLDED = "the batch norm after it is folded in, with the right values"
BEHIND_A_DIFFERENCE = "it may be stored in another form, and its input already differs"
_WRONG = 2
"""In units of the root of eps, which is far beyond any rounding."""
_CARRIED = 2
"""A result with no more error than this many times its input's owes none to the weight."""
_LEAST = 0.02
_GROSS = 0.3
_SAMPLE = 4096


def excuse(pair: Pair, measured: Measurement, index: RulingIndex) -> str:
    if pair.reference.entry in index.alignment.folded:
        return FOLDED
    if not pair.is_measurable or measured.typical_row < _LEAST or measured.unequal_non_finite:
        return ""
    if pair.candidate.entry.fed:
        return ""  # What agrees was computed from the reference's weight.

    def agrees(other: Pair) -> bool:
        rounding = min(
            after_many_calls(index.precisions.of(other)).typical, measured.typical_row / 8
        )
        given = index.inputs_by_call.get(other.reference.entry.call, ())[:1]
        carried = _CARRIED * sum(index.measured[x].typical_row for x in given if x.is_measurable)
        found = index.measured[other]
        return other.is_measurable and (found.worst_row <= rounding or found.typical_row < carried)

    results = list(_first_results(pair, index))
    if results and all(map(agrees, results)):
        is_function = measured.typical_row >= _GROSS and _is_monotonic(pair)
        return STORED_DIFFERENTLY * (is_function or _has_lone_neighbours(pair, index.alignment))
    if not results and _is_past_a_sketch(index) and measured.typical_row >= _GROSS:
        return UNSEEN_FORM * _is_monotonic(pair)
    # What is computed from it is still judged, so a fault cannot pass this way.
    given = index.inputs_by_call.get(results[0].reference.entry.call, ()) if results else ()
    is_behind = any(
        index.measured[x].typical_row > _WRONG * index.precisions.of(x) ** 0.5 for x in given[:1]
    )
    return BEHIND_A_DIFFERENCE * (is_behind and _has_lone_neighbours(pair, index.alignment))


def _is_past_a_sketch(index: RulingIndex) -> bool:
    """Whether activations are judged, but a sketch hides all the logits."""
    logits = [p for p in index.alignment.pairs if p.reference.entry.stage is Stage.LOGITS]
    are_hidden = len(beyond_sketches(logits)) == len(logits) > 0
    return are_hidden and any(p.reference.entry.stage is Stage.ACTIVATIONS for p in index.measured)


def _has_lone_neighbours(pair: Pair, alignment: Alignment) -> bool:
    """Whether a weight nearby lacks a partner, even in part, and so may be folded into this one."""
    entries = dict(zip(("reference", "candidate"), pair.entries, strict=True))
    around = {side: owner_key(owner_key(weight_key(e)))[1] for side, e in entries.items()}
    covered: Counter[Entry] = Counter()
    for view in (view for w in alignment.weights for view in (w.reference, w.candidate)):
        if owner_key(weight_key(view.entry)) in map(owner_key, map(weight_key, pair.entries)):
            covered[view.entry] += view.size
    return any(size < entry.size for entry, size in covered.items()) or any(
        item.entry.role is Role.PARAMETER
        and item.entry.path.startswith(around[item.side])
        and not item.is_tied
        for item in alignment.unpaired
    )


def _is_monotonic(pair: Pair) -> bool:
    """Whether one side is a rising or a falling function of the other."""
    positions = np.linspace(
        0, pair.reference.size - 1, min(pair.reference.size, _SAMPLE), dtype=int
    )
    views = pair.reference, pair.candidate
    sides = (
        known_values(*views)
        if pair.is_sketched
        else [elements_at(v.elements(), positions) for v in views]
    )
    ours, theirs = (side.real.astype(np.float64) for side in sides)
    if not (np.ptp(ours) and np.ptp(theirs)):
        return bool(np.ptp(ours) == np.ptp(theirs))
    steps = np.diff(theirs[np.argsort(ours)])
    slack = 2 * stored_eps(pair) * np.abs(theirs).max()
    return bool((steps >= -slack).all() or (steps <= slack).all())


def _first_results(weight: Pair, index: RulingIndex) -> Iterator[Pair]:
    """The outputs of the innermost compared call around each use of a weight."""
    side, entry, outputs = index.reference, weight.reference.entry, index.outputs_by_call
    user = side.user_of(weight_key(entry))
    uses = [call for call in side.calls_of[user] if call.step == entry.step] if user else []
    nearest = {next((c.id for c in side.trace.lineage(u.id) if c.id in outputs), -1) for u in uses}
    return (pair for call in nearest for pair in outputs.get(call, ()))
