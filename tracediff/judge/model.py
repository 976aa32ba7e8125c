"""What the judge decides: about one pair, about one divergence, and about the whole comparison."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from tracediff.align.model import Alignment, Pair, Unpaired
from tracediff.config.tolerances import NONE_GIVEN, Tolerance
from tracediff.frozen import Frozen
from tracediff.measure.measurement import Measurement
from tracediff.trace.model import Call, Entry
from tracediff.trace.operations import Operation
from tracediff.trace.stages import Stage


class Verdict(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"


class Status(StrEnum):
    PASS = "pass"
    EXCUSED = "excused"
    """It differs, for a reason that is no fault."""
    FAIL = "fail"
    INHERITED = "inherited"
    """It differs, and so does something that it was computed from."""
    INCONCLUSIVE = "inconclusive"
    """It differs because of a random draw."""

    @property
    def agrees(self) -> bool:
        return self in (Status.PASS, Status.EXCUSED)


class State(StrEnum):
    """Where a value of the reference ends in the ledger. The worst comes first."""

    DIFFERS = "differs"
    FOLLOWS = "follows"
    OPEN = "open"
    """Nothing vouches for it."""
    AGREES = "agrees"
    COVERED = "covered"
    """It was not compared, but what it feeds was."""
    UNUSED = "unused"


class Check(Frozen, frozen=True):
    quantity: str
    observed: float
    allowed: float
    wording: str = ""
    """What to say instead of the two figures, where they would mean little."""
    error: float | None = None
    """The relative error that the wording quotes."""

    @classmethod
    def failed(cls, quantity: str, wording: str) -> "Check":
        return cls(quantity, 1, 0, wording)

    @property
    def holds(self) -> bool:
        return self.observed <= self.allowed

    @property
    def strain(self) -> float:
        """The share of the allowance that is used."""
        if not self.allowed:
            return math.inf if self.observed else 0.0
        return self.observed / self.allowed

    def __str__(self) -> str:
        observed, allowed = map(_figure, (self.observed, self.allowed))
        return self.wording or f"{self.quantity} {observed}, allowed {allowed}"


class Ruling(Frozen, frozen=True, eq=False):
    pair: Pair
    measurement: Measurement
    status: Status
    checks: Sequence[Check]
    """The most telling first."""
    reason: str = ""
    """Why it is excused or inconclusive."""
    tolerance: Tolerance = NONE_GIVEN
    blind: str = ""
    """Why a pass proves nothing."""
    catches: float | None = None
    """A relative error that would surely have failed. None for integers and given tolerances."""
    inner: tuple[Operation, Operation] | None = None
    """Where the difference shows, if that is only on the way to the pair."""

    @property
    def entry(self) -> Entry:
        return self.pair.reference.entry

    @property
    def check(self) -> Check:
        """The first check that fails, or else the first."""
        return next((check for check in self.checks if not check.holds), self.checks[0])


class Assessment(Frozen, frozen=True):
    """What a model of rounding expects of a pair."""

    checks: Sequence[Check]
    follows: Ruling | None = None
    """Something that differs, and that the pair was computed from."""
    excuse: str = ""
    """Why it is no fault if a check fails."""
    doubt: str = ""
    """Why nothing can be concluded if a check fails."""
    update_error: float = 0.0
    """The relative error of after minus before, if that is more than rounding."""
    blind: str = ""
    """Why nothing can be concluded if every check holds."""
    catches: float | None = None
    """A relative error that would surely fail, if the first check is of something else."""


@dataclass(frozen=True, eq=False)
class Divergence:
    """A difference that nothing earlier accounts for, and the module or weight to blame."""

    ruling: Ruling
    reference: str
    candidate: str
    calls: tuple[Call, Call] | None = None
    agreeing: Sequence[Ruling] = ()
    """What the blamed code was given, all of which agrees."""
    source: str = ""
    """The candidate's line that was running."""
    origin: Ruling | None = None
    """The tensor where it began, if that was at padded positions only."""


@dataclass(frozen=True)
class Gap:
    """Something that should have been compared and could not be, or that is wrong on its own."""

    problem: str
    verdict: Verdict = Verdict.FAIL
    entry: Entry | None = None
    """The first tensor that this leaves without a partner."""
    kind: str = "missing"
    """Or the sanity rule that the candidate's `entry` breaks."""


@dataclass(frozen=True, eq=False)
class Judgement:
    alignment: Alignment
    rulings: Sequence[Ruling]
    """In the order of cause."""
    unpaired: Sequence[Unpaired]
    divergences: Sequence[Divergence]
    gaps: Sequence[Gap]
    warnings: Sequence[str]
    precision_drops: Sequence[str]
    ignored: int
    ledger: Mapping[Entry, State]
    unmeasured: Mapping[Pair, str] = field(default_factory=dict)
    """The pairs that a sketch is not enough to compare, each with the reason."""

    @property
    def verdict(self) -> Verdict:
        return verdict_on(self.rulings, self.gaps)

    def verdict_of(self, stage: Stage) -> Verdict:
        return verdict_on(
            [ruling for ruling in self.rulings if ruling.entry.stage is stage],
            [gap for gap in self.gaps if gap.entry and gap.entry.stage is stage],
        )


def verdict_on(rulings: Sequence[Ruling], gaps: Sequence[Gap] = ()) -> Verdict:
    statuses, verdicts = {r.status for r in rulings}, {gap.verdict for gap in gaps}
    if statuses & {Status.FAIL, Status.INHERITED} or Verdict.FAIL in verdicts:
        return Verdict.FAIL
    return Verdict.INCONCLUSIVE if Status.INCONCLUSIVE in statuses or gaps else Verdict.PASS


def _figure(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.1e}" if value else "0"
