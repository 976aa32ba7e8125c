"""Pairs evaluations by their inputs."""

from collections.abc import Iterator, Sequence

from tracediff.align.sampling import Sampler
from tracediff.align.side import Side
from tracediff.measure.view import View
from tracediff.trace.model import Call, Role

_SAME_INPUT = 0.02
_MOST_SKIPPED = 64


def same_inputs(
    sides: tuple[Side, Side], ours: Sequence[Call], theirs: Sequence[Call], sampler: Sampler
) -> Iterator[tuple[Call, Call]]:
    """In order, passing over the runs that only one side made."""
    start = 0
    for call in ours:
        given = sides[0].main_tensor(call, Role.INPUT)
        for position in range(start, min(start + _MOST_SKIPPED, len(theirs))) if given else ():
            other = sides[1].main_tensor(theirs[position], Role.INPUT)
            if given and other and sampler.nearest(View(given), View(other)) <= _SAME_INPUT:
                yield call, theirs[position]
                start = position + 1
                break
