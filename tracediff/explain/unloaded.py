"""Finds the candidate's weights that still have the values they were created with."""

from tracediff.align.sampling import UNRELATED, Sampler
from tracediff.judge.model import Judgement, Ruling, Status
from tracediff.trace.model import Entry, Role
from tracediff.trace.operation_names import CALL, GIVEN
from tracediff.trace.operations import DRAW, Graph
from tracediff.trace.stages import Stage


def unloaded_weights(judgement: Judgement) -> list[Ruling]:
    """Those that were drawn at random and are unlike the reference's, with their constant peers."""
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
        if is_drawn(ruling.pair.candidate.entry, graph)
        if sampler.nearest(*ruling.pair.views) > UNRELATED
    }
    return [x for x in differing if x in drawn or (drawn and sampler.is_constant(x.pair.candidate))]


def is_drawn(weight: Entry, graph: Graph) -> bool:
    """Whether random numbers made it, and nothing that came from elsewhere."""
    maker = graph.maker(weight)
    if maker is None:
        return False
    draws = {x.id for x in graph.behind(maker, ()) if DRAW in x.scalars}
    return bool(draws) and all(x.name not in (GIVEN, CALL) for x in graph.behind(maker, draws))
