"""Finds how far a port gets that is right so far, but unfinished or stopped by a crash.

A port is unfinished only if it does nothing beyond that place. Whatever it hands on must be a value
that the reference has there too, or a wrong function could be taken for a missing one.
"""

from dataclasses import dataclass

from tracediff.align.sampling import Sampler
from tracediff.align.side import Side, module_key
from tracediff.judge.gaps import first_unported
from tracediff.judge.model import Judgement, Problem, Verdict
from tracediff.judge.noise.precision import coarsest_eps
from tracediff.judge.noise.rounding import after_whole_model
from tracediff.measure.engine import measure
from tracediff.measure.view import View
from tracediff.trace.model import Call, Entry, Role, Trace
from tracediff.trace.stages import COMPUTED

_LACKS = (
    *(Problem.NO_STEP, Problem.NO_STAGE, Problem.NO_MATCHING_STAGE, Problem.SHORTFALL),
    *(Problem.UNMATCHED_RUN, Problem.USED_RESULT, Problem.REQUIRED, Problem.NO_MAIN_OUTPUT),
    *(Problem.LOSS_NOT_COMPARED, Problem.UPDATE_NOT_COMPARED),
)


@dataclass(frozen=True)
class Frontier:
    """Where the candidate stops, in the reference's calls."""

    done: Call | None
    """The outermost call that ended last before it."""
    next: Call
    ported: int
    """How many of the reference's modules lie before it."""
    modules: int


def unfinished_at(judgement: Judgement) -> Frontier | None:
    """Where an unfinished candidate stops, if it is right up to there.

    None if it has a bug in what it does compute, or if nothing is missing at its end.
    """
    alignment = judgement.alignment
    if judgement.verdict is Verdict.PASS or not alignment.candidate.complete:
        return None
    reference = Side(alignment.reference)
    if alignment.candidate.dumped_at:
        return _end_of_dump(judgement, reference)
    unported = list(first_unported(alignment, reference))
    if not (unported and _lacks_only_what_follows(judgement, unported[-1])):
        return None
    waiting = (call for first in unported for call in reference.calls_of[module_key(first)])
    inputs = [entry for call in waiting for entry in reference.tensors(call, Role.INPUT)]
    candidate = Side(alignment.candidate)
    handed_on = [
        *(divergence.ruling.pair.candidate.entry for divergence in judgement.divergences),
        *(entry for entry in candidate.model_outputs if not entry.optional),
    ]
    agreeing = {r.pair.candidate.entry.checksum for r in judgement.rulings if r.status.agrees}
    eps = max(map(coarsest_eps, alignment.traces))
    for entry in (entry for entry in handed_on if entry.checksum not in agreeing):
        is_given_next = any(_agree(own, entry, eps) for own in inputs)
        if not (is_given_next or _is_made_on_the_way(entry, reference, candidate, eps)):
            return None
    return _frontier(reference, unported[-1])


def _end_of_dump(judgement: Judgement, reference: Side) -> Frontier | None:
    """Where a dump stops: at the reference's first call after the last value that was compared.

    None unless all of its values agree, and all that it lacks comes after them.
    """
    calls, entries = reference.trace.calls, [ruling.entry for ruling in judgement.rulings]
    last = max((e for e in entries if e.call is not None), key=lambda entry: entry.id, default=None)
    if last is None or last.call is None or judgement.divergences:
        return None
    # The call that it is the input of has yet to run, but not one that it is the output of.
    begun = last.call if last.role is Role.INPUT else reference.last_within[last.call] + 1
    first = next(
        (call for call in calls.values() if call.id >= begun and call.parent is not None), None
    )
    is_short = first and first.step == last.step and _lacks_only_what_follows(judgement, first)
    return _frontier(reference, first) if first and is_short else None


def crashed_in(judgement: Judgement) -> tuple[Call, Frontier] | None:
    """The candidate's innermost call that never ended, and the reference's that stands for it."""
    alignment = judgement.alignment
    candidate, partners = alignment.candidate, {own: ref for ref, own, _ in alignment.calls}
    running = () if candidate.complete else candidate.lineage(max(candidate.calls, default=None))
    unended = [call for call in running if not candidate.tensors_of(call, Role.OUTPUT)]
    partner = next((partners[call] for call in unended if call in partners), None)
    if partner is None:
        return None
    reference = Side(alignment.reference)
    inside = reference.children.get(partner.id, ())
    begun = [place for place, call in enumerate(inside) if call in partners.values()]
    after = inside[max(begun, default=-1) + 1 :]
    return unended[0], _frontier(reference, after[0] if after else partner)


def _lacks_only_what_follows(judgement: Judgement, first: Call) -> bool:
    """Whether all that keeps it from passing lies in the calls around `first`, or from it on."""
    trace = judgement.alignment.reference
    ended = set(map(module_key, _ended_before(trace, first)))

    def follows(entry: Entry) -> bool:
        is_computed = entry.stage in COMPUTED and entry.call is not None
        return is_computed and module_key(trace.calls[entry.call or 0]) not in ended

    differing = [divergence.ruling.entry for divergence in judgement.divergences]
    lacking = (gap.entry for gap in judgement.gaps if gap.entry and gap.entry.step == first.step)
    return (
        all(map(follows, differing))
        and any(map(follows, [*differing, *lacking]))
        and all(gap.problem in _LACKS for gap in judgement.gaps)
        and not any(ruling.too_noisy for ruling in judgement.rulings)
    )


def _ended_before(trace: Trace, first: Call) -> list[Call]:
    around = set(trace.lineage(first.id))
    return [call for call in trace.calls.values() if call.id < first.id and call not in around]


def _agree(own: Entry, other: Entry, eps: float) -> bool:
    views = View(own), View(other)
    if any(view.is_sampled or view.entry.data is None for view in views):
        return False
    limit = after_whole_model(eps).limit
    measured = (measure(views[0], fit.candidate, None) for fit in Sampler().fits(*views))
    return any(
        x.typical_row <= limit.typical and x.worst_row <= limit.worst and not x.unequal_non_finite
        for x in measured
    )


def _is_made_on_the_way(entry: Entry, reference: Side, candidate: Side, eps: float) -> bool:
    """Whether some operation of the reference has its value, as a function between modules may."""
    made, limit = candidate.graph.maker(entry), after_whole_model(eps).limit.typical
    alike = (x for x in reference.graph if made and x.shape == made.shape)
    return made is not None and any(made.gap_to(operation) <= limit for operation in alike)


def _frontier(reference: Side, next_call: Call) -> Frontier:
    trace = reference.trace
    before = _ended_before(trace, next_call)
    ids = {call.id for call in before}
    outermost = (call for call in reversed(before) if call.parent not in ids)
    modules = {module_key(call) for call in trace.calls.values() if call.parent is not None}
    ported = modules.intersection(map(module_key, before))
    return Frontier(next(outermost, None), next_call, len(ported), len(modules))
