"""Tries one case on both kernels, and shrinks a case that fails."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import takewhile

import numpy as np

from tracediff.kernels.accuracy import Excess, Values, Yardstick, as_floats, is_judged
from tracediff.kernels.cases import Case, Cases
from tracediff.kernels.running import BoundKernel, CallValues
from tracediff.kernels.values import LAYOUTS
from tracediff.trace.dtypes import Array

_LARGEST_TILE = 256
_SECONDS_TO_SHRINK = 60


class Ending(Enum):
    PASSED = auto()
    DROPPED = auto()
    """The reference raises, or is not finite, or the user's constraints rule the case out."""
    REFUSED = auto()
    """Only the candidate raises."""
    # The ways to fail
    COUNT = auto()
    SHAPE = auto()
    NOT_FINITE = auto()
    UNWRITTEN = auto()
    OVERWRITES = auto()
    DIFFERS = auto()
    IMPRECISE = auto()


@dataclass(frozen=True, eq=False)
class CaseResult:
    """How one case came out."""

    case: Case
    ending: Ending
    name: str = ""
    """Of the value at fault."""
    facts: Mapping[str, object] = field(default_factory=dict)
    excess: Excess | None = None

    @property
    def has_failed(self) -> bool:
        if self.ending is Ending.REFUSED:
            return self.case.is_example
        return self.ending not in (Ending.PASSED, Ending.DROPPED)


@dataclass(frozen=True, eq=False)
class Contest:
    """Two kernels that are to agree."""

    reference: BoundKernel
    candidate: BoundKernel
    usual: Values
    """What the reference gives for the example."""
    _tried: dict[Case, CaseResult] = field(default_factory=dict)
    _hasty: set[Case] = field(default_factory=set)
    _failed_at: list[float] = field(default_factory=list)

    def is_within(self, seconds: float) -> bool:
        """Of the first failure. The verdict is known by then, and the rest only describes it."""
        return not self._failed_at or time.monotonic() - self._failed_at[0] < seconds

    @property
    def cases(self) -> Cases:
        return self.reference.cases

    @property
    def trials(self) -> list[CaseResult]:
        return list(self._tried.values())

    @property
    def failed(self) -> list[CaseResult]:
        return list(filter(_has_failed, self._tried.values()))

    def can_show(self, case: Case) -> bool:
        """Whether the candidate can be given the case's layout."""
        has_strides = self.candidate.framework.has_strides and not self.candidate.takes_pointers
        return has_strides or case.variation not in LAYOUTS

    def trial(self, case: Case) -> CaseResult:
        """Once one case has failed, the others only show a pattern, and are nudged less."""
        if case not in self._tried:
            is_hasty = bool(self._failed_at)
            self._tried[case] = self._try(case, is_hasty=is_hasty)
            self._hasty.update([case] if is_hasty else [])
            self._failed_at.extend([time.monotonic()] * self._tried[case].has_failed)
        return self._tried[case]

    def surely_fails(self, case: Case) -> bool:
        if self.trial(case).has_failed and case in self._hasty:
            self._hasty.remove(case)
            self._tried[case] = self._try(case, is_hasty=False)
        return self._tried[case].has_failed

    def shrunk(self, case: Case) -> CaseResult:
        """The simplest case that still fails: no odd values or layout, and the smallest sizes."""
        while simpler := next(filter(self.surely_fails, self._in_time(self._simpler(case))), None):
            case = simpler
        return self._tried[case]

    def try_tiles(self, case: Case) -> None:
        """With each axis at each even size, which shows how large a mishandled tile is."""
        for old, allowed in self.cases.allowed_sizes.items() if case.sizes else ():
            even = (
                case.resized({old: size})
                for size in allowed
                if not size % 2 and size <= _LARGEST_TILE
            )
            for other in filter(self.cases.is_affordable, self._in_time(even)):
                self.trial(other)

    def _in_time(self, cases: Iterable[Case]) -> Iterator[Case]:
        return takewhile(lambda _: self.is_within(_SECONDS_TO_SHRINK), cases)

    def _simpler(self, case: Case) -> Iterator[Case]:
        if case.is_example:
            yield Case(tuple((size, size) for size in self.cases.example.axes))
        if case.variation:
            yield replace(case, variation="", target=0)
        if case.dtype:
            yield replace(case, dtype="")
        for old, size in case.sizes:
            smaller = (new for new in self.cases.allowed_sizes.get(old, ()) if new < size)
            yield from (case.resized({old: new}) for new in smaller)

    def _try(self, case: Case, *, is_hasty: bool) -> CaseResult:
        if not self.cases.admits(case):
            return CaseResult(case, Ending.DROPPED)
        inputs = self.cases.inputs_of(case)
        try:
            own = self.reference.run(case, inputs)
        except Exception:
            return CaseResult(case, Ending.DROPPED)
        judged = {
            name: x
            for name, x in own.values.items()
            if case.is_example or is_judged({name: x}, self.usual)
        }
        if not judged.keys() >= own.results.keys():
            return CaseResult(case, Ending.DROPPED)
        try:
            other = self.candidate.run(case, inputs, room=list(own.values.values()))
        except Exception as error:
            return CaseResult(case, Ending.REFUSED, facts={"error": error})
        if failed := self._in_effects(case, own, other):
            return failed
        yardstick, given = (
            Yardstick(self.reference, case, inputs, own, self.usual, is_hasty=is_hasty),
            _named_as(own, other),
        )
        trials = (_of_value(case, name, given[name], yardstick) for name in judged if name in given)
        return next(filter(None, trials), CaseResult(case, Ending.PASSED))

    def _in_effects(self, case: Case, own: CallValues, other: CallValues) -> CaseResult | None:
        for name in other.changed:
            if name not in (*self.reference.writes, *own.changed):
                return CaseResult(case, Ending.OVERWRITES, name)
        if self.reference.framework is self.candidate.framework:
            for name in set(own.changed) & set(self.reference.writes) - set(self.candidate.writes):
                return CaseResult(case, Ending.UNWRITTEN, name)
        counts = {"expected": len(own.results), "found": len(other.results)}
        return (
            CaseResult(case, Ending.COUNT, facts=counts) if len(set(counts.values())) > 1 else None
        )


def _has_failed(trial: CaseResult) -> bool:
    return trial.has_failed


def _named_as(own: CallValues, other: CallValues) -> Values:
    """The candidate's values. Results pair by their keys, or else in their order."""
    if own.results.keys() == other.results.keys():
        return other.values
    return replace(
        other, results=dict(zip(own.results, other.results.values(), strict=True))
    ).values


def _of_value(case: Case, name: str, given: Array, yardstick: Yardstick) -> CaseResult | None:
    expected = yardstick.expected[name]
    if given.shape != expected.shape:
        shapes = {"expected": list(expected.shape), "found": list(given.shape)}
        return CaseResult(case, Ending.SHAPE, name, shapes)
    own, other = as_floats(expected), as_floats(given)
    is_finite = np.isfinite(own) & np.isfinite(other)
    if count := (~is_finite & (own != other) & ~(np.isnan(own) & np.isnan(other))).sum():
        return CaseResult(case, Ending.NOT_FINITE, name, {"count": int(count), "size": own.size})
    if (excess := yardstick.excess(name, given)) is None:
        return None
    ending = Ending.IMPRECISE if excess.is_only_imprecise else Ending.DIFFERS
    return CaseResult(case, ending, name, {"dtype": expected.dtype.name}, excess)
