"""Applies the user's [[pair]] rules, and remembers which of them did anything."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from tracediff.config.pair_rules import Counterpart, PairRule
from tracediff.errors import TracediffError
from tracediff.measure.layouts import shape_after
from tracediff.measure.view import View
from tracediff.trace.model import Entry

_Named = TypeVar("_Named")


class HandRules:
    """The config's pairing rules, and which of them have matched."""

    def __init__(self, rules: Sequence[PairRule]) -> None:
        self._rules = rules
        self._used: set[PairRule] = set()

    def matches(
        self, reference: Mapping[str, _Named], candidate: Mapping[str, _Named]
    ) -> Iterator[tuple[str, _Named, _Named, Counterpart]]:
        """For each name, the first rule that leads to a name of the candidate.

        Rules that take a slice of the reference do not exclude each other: they are its parts.
        """
        for name, ref in reference.items() if self._rules else ():
            is_sliced = False
            for rule in self._rules:
                said = rule.counterpart(name)
                if said and said.name in candidate and (said.slices_reference or not is_sliced):
                    self._used.add(rule)
                    yield rule.reference, ref, candidate[said.name], said
                    if not (is_sliced := said.slices_reference):
                        break

    def views(self, said: Counterpart, reference: Entry, candidate: Entry) -> tuple[View, View]:
        views = View(reference, said.reference_layout), View(candidate, said.candidate_layout)
        for view in views:
            try:
                shape_after(() if view.entry.absent else view.layout, view.entry.shape)
            except ValueError as error:
                raise TracediffError(
                    f"{said.rule} cannot be applied to {view.entry.name!r}: {error}. "
                    "Correct its layout, or narrow its pattern."
                ) from None
        return views

    def warnings(self) -> list[str]:
        return [f"{rule} pairs nothing" for rule in self._rules if rule not in self._used]
