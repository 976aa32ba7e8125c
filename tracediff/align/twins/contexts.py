"""Tells apart rows that have the same main input, by what else they were given."""

from collections.abc import Mapping, Sequence

from tracediff.align.sampling import Sampler
from tracediff.align.twins.runs import Row, Run
from tracediff.measure.view import View

SAME_CONTEXT = 0.05
_MOST_CONTEXTS = 64


def contexts(runs: Sequence[Run], sampler: Sampler) -> Mapping[Row, int]:
    """A number for each row, which it shares with those whose context is the same."""
    known: list[View] = []
    found = {}
    for run in runs:
        if run.context is None:
            return {}
        for row in run.rows:
            own = row.of(run.context)
            alike = (
                n for n, view in enumerate(known) if sampler.nearest(view, own) <= SAME_CONTEXT
            )
            found[row] = next(alike, len(known))
            known += [own] * (found[row] == len(known))
            if len(known) > _MOST_CONTEXTS:
                return {}
    return found
