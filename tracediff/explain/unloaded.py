"""Finds the candidate's weights that still have the values they were created with."""

from collections.abc import Iterator, Sequence

from tracediff.align.model import Pair
from tracediff.align.names import attribute, order_by_stems
from tracediff.align.sampling import UNRELATED, Sampler
from tracediff.align.side import Side, owner_of
from tracediff.grouping import grouped
from tracediff.judge.model import Judgement, Ruling, Status
from tracediff.trace.model import Role
from tracediff.trace.operations import Graph
from tracediff.trace.stages import Stage


def unloaded_weights(judgement: Judgement) -> list[Ruling]:
    """Those that are unlike the reference's, and were drawn at random or are one constant."""
    graph, sampler = Graph(judgement.alignment.candidate), Sampler()
    differing = [
        ruling
        for ruling in judgement.rulings
        if ruling.entry.stage is Stage.PARAMETERS and ruling.entry.role is Role.PARAMETER
        if not ruling.entry.step and ruling.status is not Status.PASS
        if not any(entry.absent for entry in ruling.pair.entries)
    ]
    drawn = {
        ruling
        for ruling in differing
        if graph.is_drawn(ruling.pair.candidate.entry)
        if sampler.nearest(*ruling.pair.views) > UNRELATED
    }
    filled = {
        ruling
        for ruling in differing
        if sampler.is_constant(ruling.pair.candidate)
        if drawn
        or (ruling.status is Status.FAIL and not sampler.is_constant(ruling.pair.reference))
    }
    return [ruling for ruling in differing if ruling in drawn or ruling in filled]


def interchangeable(unloaded: Sequence[Ruling], reference: Side) -> Iterator[list[Pair]]:
    """The groups whose partners are a guess: parallel branches of one shape, with unlike names."""

    def place(pair: Pair) -> object:
        calls = reference.calls_of.get(owner_of(pair.reference.entry))
        at = reference.branch_point(calls[0]) if calls else pair
        return at, attribute(pair.reference.entry.path), pair.reference.shape

    for pairs in grouped((ruling.pair for ruling in unloaded), place).values():
        owners = ([owner_of(pair.entries[side])[1] for pair in pairs] for side in (0, 1))
        if len(pairs) > 1 and order_by_stems(*owners) != list(range(len(pairs))):
            yield pairs
