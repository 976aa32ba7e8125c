"""A batch may be cut among the ranks first, and each rank's share then into micro-batches.

The ranks' first micro-batches are then not the batch's first rows, so the pieces are dealt anew.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tracediff.align.ranks.distributed import DIRECTIONS, DistributedTensor
from tracediff.align.ranks.similarity import Similarity
from tracediff.align.ranks.whole import Whole, joined
from tracediff.align.side import belongs_to_weight
from tracediff.config.placement_rules import Sharding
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
    ref: Sequence[DistributedTensor], cand: Sequence[DistributedTensor], similarity: Similarity
) -> tuple[list[DistributedTensor], list[DistributedTensor]]:
    steps = [grouped(side, lambda tensor: tensor.entry.step) for side in (ref, cand)]
    dealt: dict[DistributedTensor, DistributedTensor] = {}
    cuts: list[_Batch] = []
    for step in sorted(steps[0].keys() & steps[1].keys()):
        a, b = (_batch_of(side[step]) for side in steps)
        if a and b and any(batch.is_shared_out and batch.calls > 1 for batch in (a, b)):
            distance = max(similarity.distances(a.whole, b.whole), default=2)
            cuts = [a, b] if distance <= _SAME_DATA else []
        # A step that kept only its losses is taken to be cut as the one before.
        for side, batch in zip(steps, cuts, strict=False):
            dealt |= _dealt(side[step], batch) if batch.is_shared_out else ()
    return [dealt.get(t, t) for t in ref], [dealt.get(t, t) for t in cand]


def _batch_of(step: Sequence[DistributedTensor]) -> _Batch | None:
    inputs = (t for t in step if t.entry.stage is Stage.INPUTS and t.is_on_grid)
    if not (calls := next(iter(_by_name(list(inputs))), None)):
        return None
    direction = next((d for d in DIRECTIONS if not calls[0].is_uniform(d)), None)
    lines = [call.rows[0][:1] if direction is None else call.lines(direction)[0] for call in calls]
    if (whole := joined(_rank_by_rank(lines), Sharding("split", 0))) is None:
        return None
    return _Batch(whole, direction or 0, len(calls), direction is not None)


def _dealt(
    step: Sequence[DistributedTensor], batch: _Batch
) -> Iterator[tuple[DistributedTensor, DistributedTensor]]:
    computed = [t for t in step if t.is_on_grid and not belongs_to_weight(t.entry)]
    for namesakes in _by_name(computed):
        in_each_call, rest = divmod(len(namesakes), batch.calls)
        for series in (namesakes[n::in_each_call] for n in range(0 if rest else in_each_call)):
            lines = zip(*(tensor.lines(batch.direction) for tensor in series), strict=True)
            flat = [_rank_by_rank(line) for line in lines]
            count = len(flat[0]) // batch.calls
            for call, tensor in enumerate(series):
                own = [parts[call * count : (call + 1) * count] for parts in flat]
                rows = own if batch.direction else list(map(list, zip(*own, strict=True)))
                yield tensor, replace(tensor, rows=rows)


def _rank_by_rank(calls: Sequence[Sequence[Whole]]) -> list[Whole]:
    return [part for of_rank in zip(*calls, strict=True) for part in of_rank]


def _by_name(tensors: Sequence[DistributedTensor]) -> list[list[DistributedTensor]]:
    return list(grouped(tensors, lambda t: (t.entry.role, t.entry.root, t.entry.name)).values())
