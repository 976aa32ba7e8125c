"""A partial sum is a fair reading only of a tensor that the program goes on to reduce.

One that is used as it is has the values that its all-reduce would have summed. It is then read as
what the program took it for: replicas, which disagree.
"""

from collections.abc import Sequence

from tracediff.align.ranks.holdings import DIRECTIONS, Holding
from tracediff.align.ranks.sharded import Evidence, Reading, Sharded, read
from tracediff.align.side import belongs_to_weight
from tracediff.config.placement_rules import REPLICATED
from tracediff.grouping import grouped
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Role
from tracediff.trace.stages import BEFORE_BACKWARD


def unsum_what_is_never_reduced(side: Sharded) -> None:
    forward = (h for h in side.holdings if h.entry.stage in BEFORE_BACKWARD)
    floats = (h for h in forward if not dtype_named(h.entry.dtype).is_exact)
    steps = list(grouped(floats, lambda holding: holding.entry.step).values())
    for step in steps:
        is_cut_short = step is steps[-1] and not side.trace.complete
        for direction in DIRECTIONS:
            _review(side, step, direction, is_cut_short=is_cut_short)


def _review(side: Sharded, step: Sequence[Holding], direction: int, *, is_cut_short: bool) -> None:
    waiting: list[Holding] = []
    seen = set()
    for holding in step:
        reading, is_new = side.readings[holding], holding.content not in seen
        seen.add(holding.content)
        if reading.ways[direction].is_partial:
            if holding.shape and reading.evidence is not Evidence.GIVEN:
                waiting.append(holding)
        elif waiting and is_new and _may_follow_from(holding, waiting[-1]):
            if _shows_no_reduction(holding, reading, waiting, direction):
                _unsum(side, waiting, direction)
            waiting = []
    if not is_cut_short:
        _unsum(side, waiting, direction)


def _may_follow_from(later: Holding, partial: Holding) -> bool:
    """A call's results are not made of each other, and nothing tells what a named tensor is of."""
    a, b = later.entry, partial.entry
    if a.role is b.role is Role.NAMED:
        return later.shape == partial.shape
    return not belongs_to_weight(a) and (a.call is None or (a.call, a.role) != (b.call, b.role))


def _shows_no_reduction(
    later: Holding, reading: Reading, waiting: Sequence[Holding], direction: int
) -> bool:
    is_right_somewhere = reading.evidence in (Evidence.VALUES, Evidence.ONE_REPLICA)
    if later.is_uniform(direction) or is_right_somewhere:
        return False
    is_consumed = any(holding.entry.role is Role.INPUT for holding in waiting)
    return is_consumed or not reading.ways[direction].is_split


def _unsum(side: Sharded, partials: Sequence[Holding], direction: int) -> None:
    for holding in partials:
        across, within = side.readings[holding].ways
        if reading := read(holding, (across, REPLICATED) if direction else (REPLICATED, within)):
            side.readings[holding] = reading
