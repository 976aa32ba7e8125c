"""Chooses how each tensor lies on the ranks, by what the other side of the comparison holds.

The choice is only ever between readings that put every rank's every element before the judge.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from tracediff.align.ranks.holdings import DIRECTIONS, Holding
from tracediff.align.ranks.likeness import Likeness
from tracediff.align.ranks.sharded import AS_REPLICAS, Evidence, Reading, Sharded
from tracediff.align.side import belongs_to_weight
from tracediff.trace.dtypes import dtype_named

_AGREES = 0.1
_ROUNDING = 1e-4
_NEARER, _CLEARLY_NEARER = 1.2, 2

_Both = tuple[Reading, Reading]


@dataclass(frozen=True)
class _Match:
    ours: Reading
    counterpart: Holding
    theirs: Reading
    distances: Sequence[float]

    @property
    def distance(self) -> float:
        return max(self.distances)

    @property
    def kinds(self) -> list[str]:
        return [way.kind for way in (*self.ours.ways, *self.theirs.ways)]


class Inference:
    def __init__(self, own: Sharded, other: Sharded, likeness: Likeness) -> None:
        self._own, self._other, self._likeness = own, other, likeness

    def settle(self, holding: Holding) -> None:
        if holding in self._own.readings:
            return
        # A new bias is all zeros, so only its gradient shows how it lies.
        family = [h for h in self._own.family(holding) if h not in self._own.readings]
        telling = (h for h in family if len(family) == 1 or not self._likeness.is_constant(h))
        for each in (next(telling, holding), holding):
            if each not in self._own.readings:
                self._own.settle(each, self._reading(each))

    def _reading(self, holding: Holding) -> Reading:
        namesake = self._other.namesake(holding.entry)
        namesake = namesake or self._other.in_the_place_of(holding, self._own)
        named = self._tried(holding, self._with_namesake(holding, namesake)) if namesake else []
        if found := _agreeing(named):
            self._other.settle(found[0].counterpart, replace(found[0].theirs, evidence=found[1]))
        elif not (found := _agreeing(self._tried(holding, self._with_lookalikes(holding)))):
            return self._by_shape(holding, named) or _misfit(holding, namesake)
        return replace(found[0].ours, evidence=found[1])

    def _tried(self, holding: Holding, matches: Iterable[_Match]) -> list[_Match]:
        """Up to the first that differs by no more than rounding."""
        tried = []
        for match in (match for match in matches if match.distances):
            tried.append(match)
            eps = max(dtype_named(h.entry.dtype).eps for h in (holding, match.counterpart))
            if match.distance <= max(_ROUNDING, min(2 * eps, _AGREES)):
                return [match]
        return tried

    def _with_namesake(self, holding: Holding, namesake: Holding) -> Iterator[_Match]:
        calls = self._own.repeats(holding.entry) // self._other.repeats(namesake.entry)
        call, theirs = holding.entry.occurrence, list(self._other.possible(namesake))
        both = ((ours, other) for ours in self._own.possible(holding) for other in theirs)
        for ours, other in _same_shapes_first(both):
            if not self._hides_replicas(holding, ours, namesake, other):
                distances = self._likeness.distances(ours.whole, other.whole, call, calls)
                yield _Match(ours, namesake, other, distances)

    def _with_lookalikes(self, holding: Holding) -> Iterator[_Match]:
        if self._likeness.is_constant(holding) or not holding.shape:
            return  # Too many tensors would be found to be like it.
        holders = {
            (ours, Reading(AS_REPLICAS, other.rows[0][0])): other
            for ours in self._own.possible(holding)
            for other in self._likeness.lookalikes(ours.whole, self._other)
        }
        for ours, theirs in _same_shapes_first(holders):
            distances = self._likeness.distances(ours.whole, theirs.whole)
            yield _Match(ours, holders[ours, theirs], theirs, distances)

    def _hides_replicas(self, a: Holding, ours: Reading, b: Holding, theirs: Reading) -> bool:
        """Two runs that are sharded alike also fit with their replicas side by side."""
        return a.shape == b.shape and any(
            ours.ways[d].is_split
            and theirs.ways[d].is_split
            and (a.is_uniform(d) or b.is_uniform(d))
            and ours.ways[d] != self._own.options.batch_way(a, d)
            for d in DIRECTIONS
        )

    def _by_shape(self, holding: Holding, named: Sequence[_Match]) -> Reading | None:
        """No values agree, as after a fault."""
        named = [match for match in named if not _is_summed_weight(holding, match.ours)]
        if same := [m for m in named if m.ours.whole.shape == m.theirs.whole.shape] or named:
            best = _nearest([match for match in same if match.kinds == same[0].kinds], _NEARER)
            self._other.settle(best.counterpart, replace(best.theirs, evidence=Evidence.SHAPE))
            return replace(best.ours, evidence=Evidence.SHAPE)
        readings = [r for r in self._own.possible(holding) if not _is_summed_weight(holding, r)]
        readings = readings or list(self._own.possible(holding))
        batches = [self._own.options.batch_way(holding, d) for d in DIRECTIONS]
        kept = [
            r for r in readings if all(b in (None, w) for b, w in zip(batches, r.ways, strict=True))
        ]
        offered = (r for r in kept if self._likeness.is_offered(r.whole, self._other))
        return next(chain(offered, readings), None)


def _same_shapes_first(both: Iterable[_Both]) -> Iterator[_Both]:
    """Joined along a wrong axis, shards may still be the other tensor in some layout."""
    later = []
    for ours, theirs in both:
        if ours.whole.shape == theirs.whole.shape:
            yield ours, theirs
        else:
            later.append((ours, theirs))
    yield from later


def _misfit(holding: Holding, namesake: Holding | None) -> Reading:
    """The ranks' shapes fit together in no way. One that is wrong is shown, so that it fails."""
    parts = [part for row in holding.rows for part in row]
    wrong = (part for part in parts if part.shape != (namesake or holding).shape)
    return Reading(AS_REPLICAS, next(wrong, parts[0]))


def _agreeing(matches: Sequence[_Match]) -> tuple[_Match, Evidence] | None:
    if close := [match for match in matches if match.distance <= _AGREES]:
        return _nearest(close, _CLEARLY_NEARER), Evidence.VALUES
    # Where both sides' ranks differ, one that is right shows nothing: they may be shards.
    one_sided = (
        m for m in matches if not (m.ours.whole.is_disputed and m.theirs.whole.is_disputed)
    )
    partly = (match for match in one_sided if min(match.distances) <= _AGREES)
    return next(((match, Evidence.ONE_REPLICA) for match in partly), None)


def _nearest(matches: Sequence[_Match], margin: float) -> _Match:
    """The likeliest, unless another is nearer by the margin."""
    least = min(match.distance for match in matches)
    return next(match for match in matches if match.distance <= margin * least)


def _is_summed_weight(holding: Holding, reading: Reading) -> bool:
    return belongs_to_weight(holding.entry) and any(way.is_partial for way in reading.ways)
