"""The operations between the last values that agree and one that differs, on both sides."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import permutations

import numpy as np

from tracediff.align.padding import real_in, spread_mask
from tracediff.grouping import grouped
from tracediff.judge.checks import is_discrete
from tracediff.judge.model import Judgement, Quantity, Ruling
from tracediff.trace.dtypes import Array
from tracediff.trace.operation_names import MOVES
from tracediff.trace.operations import LARGEST_WHOLE, Graph, Operation, Shape

_MOST_OPERATIONS = 300
_NEAR = 0.8
"""Within this distance, two values that differ are meant to be the same."""
_SHUFFLED = 0.02
_MOST_AXES = 5
_BESIDE = 50
"""Values that are made within this many operations of each other belong to one piece of code."""


@dataclass(frozen=True, eq=False)
class RegionSide:
    """One side of a region."""

    graph: Graph
    operations: Sequence[Operation]
    """Those that lead to the difference through no value that the other side has, in order."""
    counterparts: Mapping[Operation, Operation]
    """For those whose value is near one of the other side's, the nearest."""
    verified: Collection[Operation]
    """Those that lead to a value that agrees, too."""
    lone_numbers: Collection[Operation]
    """Those that are given a number which the other side's operations never are."""
    is_omission: bool
    """Whether the value that differs is one that the other side has earlier."""

    @cached_property
    def fronts(self) -> Mapping[Operation, list[Operation]]:
        """Each first value that is near its counterpart but wrong, with what leads to it."""
        near = [operation for operation in self.operations if operation in self.counterparts]
        found: dict[Operation, list[Operation]] = {}
        for operation in near or self.operations[-1:]:
            if found.keys().isdisjoint(led := self.leading_to(operation)):
                found[operation] = led
        return found

    def leading_to(self, operation: Operation) -> list[Operation]:
        behind = set(self.graph.behind(operation, self._ends))
        return [x for x in self.operations if x in behind]

    @cached_property
    def _ends(self) -> set[int]:
        own = {operation.id for operation in self.operations}
        return {x.id for inner in self.operations for x in self.graph.operands(inner)} - own


def region_of(
    ruling: Ruling, judgement: Judgement, graphs: Sequence[Graph]
) -> tuple[RegionSide | None, RegionSide | None]:
    """None for a side whose operations were not recorded."""
    agreeing = [r.pair.entries for r in judgement.rulings if r.status.agrees]
    starts = ruling.inner or list(map(Graph.maker, graphs, ruling.pair.entries))
    ends = [
        {pair[side].made_by for pair in agreeing} - {entry.made_by}
        for side, entry in enumerate(ruling.pair.entries)
    ]
    behind = [
        graph.behind(start, stops, _MOST_OPERATIONS) if start else []
        for graph, start, stops in zip(graphs, starts, ends, strict=True)
    ]
    distances = dict(_distances(behind[0], behind[1], real_in(ruling.pair.keep)))
    allowance = _allowance(ruling)
    matched = [{pair[n] for pair, gap in distances.items() if gap <= allowance} for n in (0, 1)]
    own = []
    for graph, start, stops, same in zip(graphs, starts, ends, matched, strict=True):
        stops = (stops | {x.id for x in same}) - {start and start.id}
        found = graph.behind(start, stops, _MOST_OPERATIONS) if start else []
        own.append([x for x in found if x.id not in stops and x.lines])
    unmatched = {*own[0], *own[1]}
    near = [pair for pair, gap in distances.items() if gap < _NEAR and unmatched.issuperset(pair)]
    if judgement.alignment.reorders_channels:  # Then every move looks like a wrong one.
        near = [pair for pair in near if not any(x.name in MOVES for x in pair)]
    near.sort(key=distances.__getitem__, reverse=True)
    nearest = dict(near) | {b: a for a, b in near}

    def region_side(side: int) -> RegionSide | None:
        graph, start = graphs[side], starts[side]
        if start is None:
            return None
        beside = (x for x in graph if x.id in ends[side] and abs(x.id - start.id) < _BESIDE)
        right = [x for x in (*matched[side], *beside) if x.is_float and x is not start]
        verified = {x for value in right for x in graph.behind(value, ends[side] - {value.id})}
        numbers = [number for x in behind[1 - side] for number in x.numbers.values()]
        lone = {x for x in own[side] if not all(_is_among(n, numbers) for n in x.numbers.values())}
        is_omission = not ruling.inner and (
            start in matched[side] or any(pair[side].made_by == start.id for pair in agreeing)
        )
        return RegionSide(graph, own[side], nearest, verified - {start}, lone, is_omission)

    return region_side(0), region_side(1)


def _is_among(number: float, others: Iterable[float]) -> bool:
    """One port multiplies where another divides."""
    forms = (form for other in others for form in (other, other and 1 / other))
    return not number or any(math.isclose(abs(number), abs(form), rel_tol=1e-6) for form in forms)


def _allowance(ruling: Ruling) -> float:
    """The judge's allowance, or less where the difference itself is hardly more."""
    allowed = next(
        (check.allowed for check in ruling.checks if check.quantity is Quantity.ERROR), 1e-4
    )
    if ruling.inner:
        return min(allowed, ruling.check.observed / 3)
    if is_discrete(ruling.pair) or not ruling.pair.is_measurable:
        return 1e-4
    return min(allowed, max(ruling.measurement.relative_error, allowed) / 3)


def _distances(
    ref: Sequence[Operation], cand: Sequence[Operation], real: Array | None
) -> Iterator[tuple[tuple[Operation, Operation], float]]:
    values = cache(Operation.finite_sample)
    rivals = grouped((x for x in cand if x.sample is not None), lambda x: x.size)
    for a in ref:
        alike = [b for b in rivals.get(a.size, ()) if a.is_float == b.is_float]
        # A wrong reshape has its operand's values, so the same axes count first.
        same_axes = [b for b in alike if _axes(a) == _axes(b)]
        whole = a.size <= LARGEST_WHOLE
        keep = spread_mask(real, a.shape) if whole else None
        for b in same_axes + [b for b in alike if whole and len(_axes(a)) != len(_axes(b))]:
            x, y = values(a), values(b)
            if x is not None and y is not None and x.size == y.size > 0:
                gaps = (_distance(x, z.reshape(x.shape), keep) for z in _layouts(y, x.shape))
                gap = min(gaps, default=math.inf)
                is_shuffled = (
                    gap >= _NEAR and _distance(np.sort(x, None), np.sort(y, None), None) < _SHUFFLED
                )
                yield (a, b), _NEAR / 2 if is_shuffled else gap


def _axes(operation: Operation) -> list[int]:
    return sorted(size for size in operation.shape if size > 1)


def _layouts(values: Array, shape: Shape) -> Iterator[Array]:
    values, wanted = values.squeeze(), tuple(size for size in shape if size > 1)
    if sorted(values.shape) != sorted(wanted) or values.ndim > _MOST_AXES:
        yield from [values] if values.size == math.prod(shape) else ()
        return
    orders = permutations(range(values.ndim))
    yield from (x for order in orders if (x := values.transpose(order)).shape == wanted)


def _distance(a: Array, b: Array, keep: Array | None) -> float:
    if keep is not None:
        a, b = a * keep, b * keep
    gap = float(np.linalg.norm(a - b))
    return gap and gap / float(max(np.linalg.norm(a), np.linalg.norm(b)))
