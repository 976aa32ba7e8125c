"""A partial sum is a fair reading only of a tensor that the program goes on to reduce.

One that is used as it is has the values that its all-reduce would have summed. It is then read as
what the program took it for: replicas, which disagree.
"""

from collections.abc import Sequence

from tracediff.align.ranks.distributed import DIRECTIONS, DistributedTensor
from tracediff.align.ranks.sharded import Evidence, Reading, Sharded, read
from tracediff.align.side import belongs_to_weight
from tracediff.config.placement_rules import REPLICATED
from tracediff.grouping import grouped
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Role
from tracediff.trace.stages import BEFORE_BACKWARD


def unsum_what_is_never_reduced(side: Sharded) -> None:
    forward = (t for t in side.tensors if t.entry.stage in BEFORE_BACKWARD)
    floats = (t for t in forward if not dtype_named(t.entry.dtype).is_exact)
    steps = list(grouped(floats, lambda tensor: tensor.entry.step).values())
    for step in steps:
        is_cut_short = step is steps[-1] and not side.trace.complete
        for direction in DIRECTIONS:
            _review(side, step, direction, is_cut_short=is_cut_short)


def _review(
    side: Sharded, step: Sequence[DistributedTensor], direction: int, *, is_cut_short: bool
) -> None:
    waiting: list[DistributedTensor] = []
    seen = set()
    for tensor in step:
        reading, is_new = side.readings[tensor], tensor.content not in seen
        seen.add(tensor.content)
        if reading.shardings[direction].is_partial:
            if tensor.shape and reading.evidence is not Evidence.GIVEN:
                waiting.append(tensor)
        elif waiting and is_new and _may_follow_from(tensor, waiting[-1]):
            if _shows_no_reduction(tensor, reading, waiting, direction):
                _unsum(side, waiting, direction)
            waiting = []
    if not is_cut_short:
        _unsum(side, waiting, direction)


def _may_follow_from(later: DistributedTensor, partial: DistributedTensor) -> bool:
    """A call's results are not made of each other, and nothing tells what a named tensor is of."""
    a, b = later.entry, partial.entry
    if a.role is b.role is Role.NAMED:
        return later.shape == partial.shape
    return not belongs_to_weight(a) and (a.call is None or (a.call, a.role) != (b.call, b.role))


def _shows_no_reduction(
    later: DistributedTensor, reading: Reading, waiting: Sequence[DistributedTensor], direction: int
) -> bool:
    is_right_somewhere = reading.evidence in (Evidence.VALUES, Evidence.ONE_REPLICA)
    if later.is_uniform(direction) or is_right_somewhere:
        return False
    is_consumed = any(tensor.entry.role is Role.INPUT for tensor in waiting)
    return is_consumed or not reading.shardings[direction].is_split


def _unsum(side: Sharded, partials: Sequence[DistributedTensor], direction: int) -> None:
    for tensor in partials:
        across, within = side.readings[tensor].shardings
        if reading := read(tensor, (across, REPLICATED) if direction else (REPLICATED, within)):
            side.readings[tensor] = reading
