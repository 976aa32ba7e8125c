"""Chooses how each tensor lies on the ranks, by what the other side of the comparison holds.

The choice is only ever between readings that put every rank's every element before the judge.

A partial sum is a fair reading only of a tensor that the program goes on to reduce.

One that is used as it is has the values that its all-reduce would have summed. It is then read as
what the program took it for: replicas, which disagree.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from tracediff.align.ranks.distributed import DIRECTIONS, DistributedTensor
from tracediff.align.ranks.sharded import AS_REPLICAS, Reading, Sharded, Support, read
from tracediff.align.ranks.similarity import Similarity
from tracediff.align.side import belongs_to_weight
from tracediff.config.placement_rules import REPLICATED
from tracediff.grouping import grouped
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Role
from tracediff.trace.stages import BEFORE_BACKWARD

_AGREES = 0.1
_ROUNDING = 1e-4
_NEARER, _CLEARLY_NEARER = 1.2, 2

_Both = tuple[Reading, Reading]


@dataclass(frozen=True)
class _Match:
    """A reading of a tensor, a reading of one on the other side, and how far apart they are."""

    ref: Reading
    counterpart: DistributedTensor
    cand: Reading
    distances: Sequence[float]

    @property
    def distance(self) -> float:
        return max(self.distances)

    @property
    def kinds(self) -> list[str]:
        return [sharding.kind for sharding in (*self.ref.shardings, *self.cand.shardings)]


class Inference:
    """Settles how one side's tensors lie on its ranks, by their likeness to the other side's."""

    def __init__(self, own: Sharded, other: Sharded, similarity: Similarity) -> None:
        self._own, self._other, self._similarity = own, other, similarity

    def settle(self, tensor: DistributedTensor) -> None:
        if tensor in self._own.readings:
            return
        # A new bias is all zeros, so only its gradient shows how it lies.
        family = [t for t in self._own.family(tensor) if t not in self._own.readings]
        telling = (t for t in family if len(family) == 1 or not self._similarity.is_constant(t))
        for each in (next(telling, tensor), tensor):
            if each not in self._own.readings:
                self._own.settle(each, self._reading(each))

    def _reading(self, tensor: DistributedTensor) -> Reading:
        namesake = self._other.namesake(tensor.entry)
        namesake = namesake or self._other.in_the_place_of(tensor, self._own)
        named = self._tried(tensor, self._with_namesake(tensor, namesake)) if namesake else []
        if found := _agreeing(named):
            self._other.settle(found[0].counterpart, replace(found[0].cand, evidence=found[1]))
        elif not (found := _agreeing(self._tried(tensor, self._with_lookalikes(tensor)))):
            return self._by_shape(tensor, named) or _misfit(tensor, namesake)
        return replace(found[0].ref, evidence=found[1])

    def _tried(self, tensor: DistributedTensor, matches: Iterable[_Match]) -> list[_Match]:
        """Up to the first that differs by no more than rounding."""
        tried = []
        for match in (match for match in matches if match.distances):
            tried.append(match)
            eps = max(dtype_named(t.entry.dtype).eps for t in (tensor, match.counterpart))
            if match.distance <= max(_ROUNDING, min(2 * eps, _AGREES)):
                return [match]
        return tried

    def _with_namesake(
        self, tensor: DistributedTensor, namesake: DistributedTensor
    ) -> Iterator[_Match]:
        calls = self._own.repeats(tensor.entry) // self._other.repeats(namesake.entry)
        call, cand = tensor.entry.occurrence, list(self._other.possible(namesake))
        both = ((ref, other) for ref in self._own.possible(tensor) for other in cand)
        for ref, other in _same_shapes_first(both):
            if not self._hides_replicas(tensor, ref, namesake, other):
                distances = self._similarity.distances(ref.whole, other.whole, call, calls)
                yield _Match(ref, namesake, other, distances)

    def _with_lookalikes(self, tensor: DistributedTensor) -> Iterator[_Match]:
        if self._similarity.is_constant(tensor) or not tensor.shape:
            return  # Too many tensors would be found to be like it.
        holders = {
            (ref, Reading(AS_REPLICAS, other.rows[0][0])): other
            for ref in self._own.possible(tensor)
            for other in self._similarity.lookalikes(ref.whole, self._other)
        }
        for ref, cand in _same_shapes_first(holders):
            distances = self._similarity.distances(ref.whole, cand.whole)
            yield _Match(ref, holders[ref, cand], cand, distances)

    def _hides_replicas(
        self, a: DistributedTensor, ref: Reading, b: DistributedTensor, cand: Reading
    ) -> bool:
        """Whether these two readings would mistake identical replicas for shards.

        Two runs that are sharded alike also match when both concatenate their replicas.
        """
        return a.shape == b.shape and any(
            ref.shardings[d].is_split
            and cand.shardings[d].is_split
            and (a.is_uniform(d) or b.is_uniform(d))
            and ref.shardings[d] != self._own.options.batch_sharding(a, d)
            for d in DIRECTIONS
        )

    def _by_shape(self, tensor: DistributedTensor, named: Sequence[_Match]) -> Reading | None:
        """The reading chosen by shape, where no values agree, as after a bug. None if none fits."""
        named = [match for match in named if not _is_summed_weight(tensor, match.ref)]
        if same := [m for m in named if m.ref.whole.shape == m.cand.whole.shape] or named:
            best = _nearest([match for match in same if match.kinds == same[0].kinds], _NEARER)
            self._other.settle(best.counterpart, replace(best.cand, evidence=Support.SHAPE))
            return replace(best.ref, evidence=Support.SHAPE)
        readings = [r for r in self._own.possible(tensor) if not _is_summed_weight(tensor, r)]
        readings = readings or list(self._own.possible(tensor))
        batches = [self._own.options.batch_sharding(tensor, d) for d in DIRECTIONS]
        kept = [
            r
            for r in readings
            if all(b in (None, s) for b, s in zip(batches, r.shardings, strict=True))
        ]
        offered = (r for r in kept if self._similarity.is_offered(r.whole, self._other))
        return next(chain(offered, readings), None)


def _same_shapes_first(both: Iterable[_Both]) -> Iterator[_Both]:
    """The pairs of readings, with those whose shapes are equal first.

    Shards joined along a wrong axis may still match the other tensor in some layout.
    """
    later = []
    for ref, cand in both:
        if ref.whole.shape == cand.whole.shape:
            yield ref, cand
        else:
            later.append((ref, cand))
    yield from later


def _misfit(tensor: DistributedTensor, namesake: DistributedTensor | None) -> Reading:
    """The ranks' shapes fit together in no way. One that is wrong is shown, so that it fails."""
    parts = [part for row in tensor.rows for part in row]
    wrong = (part for part in parts if part.shape != (namesake or tensor).shape)
    return Reading(AS_REPLICAS, next(wrong, parts[0]))


def _agreeing(matches: Sequence[_Match]) -> tuple[_Match, Support] | None:
    if close := [match for match in matches if match.distance <= _AGREES]:
        return _nearest(close, _CLEARLY_NEARER), Support.VALUES
    # Where both sides' ranks differ, one that is right shows nothing: they may be shards.
    one_sided = (m for m in matches if not (m.ref.whole.is_disputed and m.cand.whole.is_disputed))
    partly = (match for match in one_sided if min(match.distances) <= _AGREES)
    return next(((match, Support.ONE_REPLICA) for match in partly), None)


def _nearest(matches: Sequence[_Match], margin: float) -> _Match:
    """The likeliest, unless another is nearer by the margin."""
    least = min(match.distance for match in matches)
    return next(match for match in matches if match.distance <= margin * least)


def _is_summed_weight(tensor: DistributedTensor, reading: Reading) -> bool:
    return belongs_to_weight(tensor.entry) and any(
        sharding.is_partial for sharding in reading.shardings
    )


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
            if tensor.shape and reading.evidence is not Support.GIVEN:
                waiting.append(tensor)
        elif waiting and is_new and _may_follow_from(tensor, waiting[-1]):
            if _shows_no_reduction(tensor, reading, waiting, direction):
                _unsum(side, waiting, direction)
            waiting = []
    if not is_cut_short:
        _unsum(side, waiting, direction)


def _may_follow_from(later: DistributedTensor, partial: DistributedTensor) -> bool:
    """Whether `later` can have been computed from the partial sum `partial`.

    One call's outputs do not come from each other. Two hand-named tensors need the same shape.
    """
    a, b = later.entry, partial.entry
    if a.role is b.role is Role.NAMED:
        return later.shape == partial.shape
    return not belongs_to_weight(a) and (a.call is None or (a.call, a.role) != (b.call, b.role))


def _shows_no_reduction(
    later: DistributedTensor, reading: Reading, waiting: Sequence[DistributedTensor], direction: int
) -> bool:
    is_right_somewhere = reading.evidence in (Support.VALUES, Support.ONE_REPLICA)
    if later.is_uniform(direction) or is_right_somewhere:
        return False
    is_consumed = any(tensor.entry.role is Role.INPUT for tensor in waiting)
    return is_consumed or not reading.shardings[direction].is_split


def _unsum(side: Sharded, partials: Sequence[DistributedTensor], direction: int) -> None:
    for tensor in partials:
        across, within = side.readings[tensor].shardings
        if reading := read(tensor, (across, REPLICATED) if direction else (REPLICATED, within)):
            side.readings[tensor] = reading
