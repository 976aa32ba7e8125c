"""Pairs the calls that use no weights, such as activations, by their place among paired calls."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from tracediff.align.calls.windows import Window
from tracediff.align.names import type_words
from tracediff.align.sampling import UNRELATED
from tracediff.align.side import Side
from tracediff.align.tensors.of_calls import CallPair, TensorPairer
from tracediff.grouping import grouped
from tracediff.trace.model import Call, Role

_AGREES = 0.02
_GROWTH = 3.0
_MOST_RIVALS = 1024


@dataclass(frozen=True)
class _Place:
    """The paired calls around a call."""

    inside: CallPair | None
    producer: CallPair | None
    previous: CallPair | None
    following: CallPair | None


class WeightlessMatcher:
    """Pairs the calls that own no weight, by their place among paired calls and by their values."""

    def __init__(self, reference: Side, candidate: Side, pairer: TensorPairer) -> None:
        self._sides = reference, candidate
        self._pairer = pairer
        self._same_types: set[tuple[str, str]] = set()
        """Classes that values have shown to be the same, for use where a bug hides the values."""

    def match(
        self, ref: list[Call], cand: list[Call], paired: Sequence[CallPair], window: Window
    ) -> list[CallPair]:
        if not (ref and cand):
            return []
        places = _places(self._sides[0], ref, {pair.reference.id: pair for pair in paired})
        places |= _places(self._sides[1], cand, {pair.candidate.id: pair for pair in paired})
        neighbourhoods: Sequence[Callable[[_Place], Hashable]] = (
            lambda place: (place.inside, place.previous, place.following),
            lambda place: place.producer and (place.inside, place.producer),
            lambda place: (place.inside, place.previous),
            lambda place: (place.inside, place.following),
            lambda place: (place.inside,),
        )
        rounds = [(n, self._by_values) for n in neighbourhoods]
        rounds += [(n, self._by_class) for n in neighbourhoods[:4]]
        rounds += [(neighbourhoods[0], self._by_elimination)]
        found: list[CallPair] = []
        for neighbourhood, choose in rounds:
            taken = {call for pair in found for call in (pair.reference, pair.candidate)}
            near = [
                grouped((c for c in calls if c not in taken), lambda c: neighbourhood(places[c]))  # noqa: B023
                for calls in (ref, cand)
            ]
            for key in near[0].keys() & near[1].keys() - {None}:
                if len(near[0][key]) * len(near[1][key]) <= _MOST_RIVALS:
                    found += choose(near[0][key], near[1][key], window)
        return sorted(found, key=lambda pair: pair.reference.id)

    def _by_values(self, ref: list[Call], cand: list[Call], window: Window) -> list[CallPair]:
        """Calls that turn related inputs into outputs that are as closely related."""
        scored = []
        for a, b in product(ref, cand):
            pair = CallPair(a, b, window, "same place, and the same values")
            before, after = self._distances(pair)
            is_related = max(before, after) < UNRELATED and after <= max(_AGREES, _GROWTH * before)
            is_related &= a.is_kernel == b.is_kernel
            if is_related and self._is_identity(0, a) == self._is_identity(1, b):
                scored.append((before + after, not self._same_class(a, b), pair))
        taken: set[Call] = set()
        pairs = []
        for *_, pair in sorted(scored, key=lambda item: item[:2]):
            if taken.isdisjoint(calls := (pair.reference, pair.candidate)):
                taken.update(calls)
                pairs.append(pair)
                self._same_types.add((pair.reference.type, pair.candidate.type))
        return pairs

    def _by_class(self, ref: list[Call], cand: list[Call], window: Window) -> list[CallPair]:
        pairs = []
        for calls in grouped(ref, lambda call: call.type).values():
            others = [other for other in cand if self._same_class(calls[0], other)]
            if len(calls) == len(others):
                matched = zip(calls, others, strict=True)
                pairs += [CallPair(a, b, window, "same place and class") for a, b in matched]
                cand = [other for other in cand if other not in others]
        return pairs

    def _by_elimination(self, ref: list[Call], cand: list[Call], window: Window) -> list[CallPair]:
        """Calls between the same neighbours, with the same shapes and in the same number."""
        pairs = []
        for is_identity in (False, True):
            calls = [call for call in ref if self._is_identity(0, call) == is_identity]
            others = [call for call in cand if self._is_identity(1, call) == is_identity]
            # A kernel may do the work of several modules, or of none.
            if len(calls) == len(others) and len({c.is_kernel for c in (*calls, *others)}) == 1:
                evidence = "same place between paired calls"
                trials = [
                    CallPair(a, b, window, evidence) for a, b in zip(calls, others, strict=True)
                ]
                pairs += trials if all(map(self._have_same_form, trials)) else []
        return pairs

    def _have_same_form(self, pair: CallPair) -> bool:
        ref, cand = self._sides
        counts = (
            len(ref.tensors(pair.reference, Role.INPUT)),
            len(cand.tensors(pair.candidate, Role.INPUT)),
        )
        return counts[0] == counts[1] and max(self._distances(pair)) < float("inf")

    def _distances(self, pair: CallPair) -> tuple[float, float]:
        before, after = (self._pairer.main_distance(pair, r) for r in (Role.INPUT, Role.OUTPUT))
        return before or 0.0, float("inf") if after is None else after

    def _same_class(self, a: Call, b: Call) -> bool:
        return type_words(a.type) == type_words(b.type) or (a.type, b.type) in self._same_types

    def _is_identity(self, side: int, call: Call) -> bool:
        given, result = (self._sides[side].main_tensor(call, r) for r in (Role.INPUT, Role.OUTPUT))
        return bool(given and result and given.checksum == result.checksum)


def _places(
    side: Side, calls: Sequence[Call], paired: Mapping[int, CallPair]
) -> dict[Call, _Place]:
    def container(call: Call) -> CallPair | None:
        return next((paired[c.id] for c in side.trace.lineage(call.parent) if c.id in paired), None)

    places = {}
    everything = sorted([*calls, *(side.trace.calls[id] for id in paired)], key=lambda c: c.id)
    for inside, members in grouped(everything, container).items():
        previous: list[CallPair | None] = [None]
        following: list[CallPair | None] = [None]
        for first, last in zip(members, reversed(members), strict=True):
            previous.append(paired.get(first.id, previous[-1]))
            following.append(paired.get(last.id, following[-1]))
        for call, before, after in zip(members, previous, reversed(following[:-1]), strict=False):
            if call.id not in paired:
                producer = side.producer(call)
                source = paired.get(producer.id) if producer else None
                places[call] = _Place(inside, source, before, after)
    return places
