"""A batch may be cut among the ranks first, and each rank's share then into micro-batches.

The ranks' first micro-batches are then not the batch's first rows, so the pieces are dealt anew.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tracediff.align.ranks.holdings import DIRECTIONS, Holding
from tracediff.align.ranks.likeness import Likeness
from tracediff.align.ranks.whole import Whole, joined
from tracediff.align.side import belongs_to_weight
from tracediff.config.placement_rules import Way
from tracediff.grouping import grouped
from tracediff.trace.stages import Stage

_SAME_DATA = 0.02


@dataclass(frozen=True)
class _Batch:
    """The first input of a step, with each rank's micro-batches after those of the rank before."""

    whole: Whole
    direction: int
    calls: int
    is_shared_out: bool


def in_order_of_rows(
    ours: Sequence[Holding], theirs: Sequence[Holding], likeness: Likeness
) -> tuple[list[Holding], list[Holding]]:
    steps = [grouped(side, lambda holding: holding.entry.step) for side in (ours, theirs)]
    dealt: dict[Holding, Holding] = {}
    cuts: list[_Batch] = []
    for step in sorted(steps[0].keys() & steps[1].keys()):
        a, b = (_batch_of(side[step]) for side in steps)
        if a and b and any(batch.is_shared_out and batch.calls > 1 for batch in (a, b)):
            distance = max(likeness.distances(a.whole, b.whole), default=2)
            cuts = [a, b] if distance <= _SAME_DATA else []
        # A step that kept only its losses is taken to be cut as the one before.
        for side, batch in zip(steps, cuts, strict=False):
            dealt |= _dealt(side[step], batch) if batch.is_shared_out else ()
    return [dealt.get(h, h) for h in ours], [dealt.get(h, h) for h in theirs]


def _batch_of(step: Sequence[Holding]) -> _Batch | None:
    inputs = (h for h in step if h.entry.stage is Stage.INPUTS and h.is_on_grid)
    if not (calls := next(iter(_by_name(list(inputs))), None)):
        return None
    direction = next((d for d in DIRECTIONS if not calls[0].is_uniform(d)), None)
    lines = [call.rows[0][:1] if direction is None else call.lines(direction)[0] for call in calls]
    if (whole := joined(_rank_by_rank(lines), Way("split", 0))) is None:
        return None
    return _Batch(whole, direction or 0, len(calls), direction is not None)


def _dealt(step: Sequence[Holding], batch: _Batch) -> Iterator[tuple[Holding, Holding]]:
    computed = [h for h in step if h.is_on_grid and not belongs_to_weight(h.entry)]
    for namesakes in _by_name(computed):
        in_each_call, rest = divmod(len(namesakes), batch.calls)
        for series in (namesakes[n::in_each_call] for n in range(0 if rest else in_each_call)):
            lines = zip(*(holding.lines(batch.direction) for holding in series), strict=True)
            flat = [_rank_by_rank(line) for line in lines]
            count = len(flat[0]) // batch.calls
            for call, holding in enumerate(series):
                own = [parts[call * count : (call + 1) * count] for parts in flat]
                rows = own if batch.direction else list(map(list, zip(*own, strict=True)))
                yield holding, replace(holding, rows=rows)


def _rank_by_rank(calls: Sequence[Sequence[Whole]]) -> list[Whole]:
    return [part for of_rank in zip(*calls, strict=True) for part in of_rank]


def _by_name(holdings: Sequence[Holding]) -> list[list[Holding]]:
    return list(grouped(holdings, lambda h: (h.entry.role, h.entry.root, h.entry.name)).values())
