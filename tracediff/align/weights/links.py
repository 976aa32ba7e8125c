"""The weights that have been matched so far."""

from collections.abc import Iterator
from dataclasses import dataclass

from tracediff.align.model import SideName, WeightKey, weight_key
from tracediff.align.sampling import Sampler
from tracediff.align.side import Side
from tracediff.measure.view import View


@dataclass(frozen=True, eq=False)
class Link:
    """Two weights, or parts of them, that are the same. Their layout is chosen later."""

    reference: View
    candidate: View
    evidence: str
    fixed: bool = False
    """Whether the user gave the layout."""


class Links:
    """The links between the two sides' weights so far, and which weights are still free."""

    def __init__(self, reference: Side, candidate: Side, sampler: Sampler) -> None:
        self.reference = reference
        self.candidate = candidate
        self.sampler = sampler
        self.all: list[Link] = []
        self.rivals: dict[tuple[SideName, WeightKey], list[str]] = {}
        """For a weight that is ambiguous, the modules that could hold its partner."""
        self._taken: set[tuple[Side, WeightKey]] = set()
        self._views: set[View] = set()

    def add(self, reference: View, candidate: View, evidence: str, *, fixed: bool = False) -> None:
        self.all.append(Link(reference, candidate, evidence, fixed))
        self.reserve(self.reference, weight_key(reference.entry))
        self.reserve(self.candidate, weight_key(candidate.entry))
        self._views |= {reference, candidate}

    def reserve(self, side: Side, key: WeightKey) -> None:
        self._taken.add((side, key))

    def is_free(self, side: Side, key: WeightKey) -> bool:
        return (side, key) not in self._taken

    def is_part_free(self, part: View) -> bool:
        return part not in self._views

    def free(self, side: Side) -> Iterator[View]:
        return (View(entry) for key, entry in side.weights.items() if self.is_free(side, key))

    def add_if_free(self, reference: View, candidate: View, evidence: str) -> None:
        keys = weight_key(reference.entry), weight_key(candidate.entry)
        if all(map(self.is_free, (self.reference, self.candidate), keys)):
            self.add(reference, candidate, evidence)
