"""Pairs evaluations, of which either side may make more than the other."""

from collections.abc import Iterator, Sequence

from tracediff.align.sampling import Sampler
from tracediff.align.side import Side
from tracediff.grouping import grouped
from tracediff.measure.view import View
from tracediff.trace.model import Call, Role

_SAME_INPUT = 0.02
_MOST_SKIPPED = 64


def paired_evaluations(
    sides: tuple[Side, Side], ours: Sequence[Call], theirs: Sequence[Call], sampler: Sampler
) -> list[tuple[Call, Call]]:
    """By their inputs. Where both sides have runs of one shape left over, their data differ."""
    pairs = list(_same_inputs(sides, ours, theirs, sampler))
    paired = {call for pair in pairs for call in pair}

    def by_shape(side: Side, calls: Sequence[Call]) -> dict[object, list[Call]]:
        left = (call for call in calls if call not in paired)
        return grouped(left, lambda c: (given := side.main_tensor(c, Role.INPUT)) and given.shape)

    a, b = map(by_shape, sides, (ours, theirs))
    pairs += (pair for shape in a for pair in zip(a[shape], b.get(shape, ()), strict=False))
    return sorted(pairs, key=lambda pair: pair[0].id)


def _same_inputs(
    sides: tuple[Side, Side], ours: Sequence[Call], theirs: Sequence[Call], sampler: Sampler
) -> Iterator[tuple[Call, Call]]:
    free = list(theirs)
    for call in ours:
        given = sides[0].main_tensor(call, Role.INPUT)
        for run in free[:_MOST_SKIPPED]:
            other = sides[1].main_tensor(run, Role.INPUT)
            if given and other and sampler.nearest(View(given), View(other)) <= _SAME_INPUT:
                yield call, run
                free.remove(run)
                break
