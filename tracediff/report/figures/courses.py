"""The error of each tensor in the order of execution, beside what was allowed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tracediff.grouping import grouped
from tracediff.judge.model import Judgement, Quantity, Ruling, Status
from tracediff.trace.stages import Stage

FORWARD, BACKWARD = "Forward pass", "Backward pass"
_TITLES = {
    Stage.PARAMETERS: "Parameters",
    Stage.GRADIENTS: BACKWARD,
    Stage.OPTIMIZER: "Optimizer state",
    Stage.UPDATES: "Updated parameters",
}


@dataclass(frozen=True)
class Point:
    ruling: Ruling
    error: float
    """Relative. Infinite where there is none to give: a NaN, or another shape."""
    allowed: float | None
    """None where the pair was judged by something other than a relative error."""

    @classmethod
    def of(cls, ruling: Ruling) -> "Point":
        measured, check = ruling.measurement, ruling.check
        if not ruling.status.agrees and (
            measured.unequal_non_finite or measured.shared_nans or not ruling.pair.is_measurable
        ):
            return cls(ruling, math.inf, None)
        if check.quantity is Quantity.UPDATED_ELEMENTS and check.error is not None:
            return cls(ruling, check.error, None)
        if check.allowance or check.quantity in (Quantity.UPDATE_ERROR, Quantity.REL_L2):
            return cls(ruling, check.observed, check.allowed)
        return cls(ruling, measured.relative_error, None)


@dataclass(frozen=True)
class Course:
    title: str
    step: int
    points: Sequence[Point]

    def place_of(self, ruling: Ruling | None) -> int | None:
        return next((n for n, point in enumerate(self.points) if point.ruling is ruling), None)

    @property
    def decades(self) -> tuple[int, int]:
        """The powers of ten between which the errors and most of the allowances lie."""
        errors = [point.error for point in self.points if 0 < point.error < math.inf]
        allowed = sorted(p.allowed for p in self.points if p.allowed and p.allowed < math.inf)
        shown = [*errors, *allowed[len(allowed) // 10 :][: len(allowed) * 4 // 5 + 1]] or [1.0]
        high = math.floor(math.log10(max(shown))) + 1
        return min(max(math.floor(math.log10(min(shown))), high - 12), high - 2), high


def courses_of(judgement: Judgement) -> list[Course]:
    """Each step's forward and backward pass, and any other stage in which a fault starts."""
    parts = grouped(
        judgement.rulings, lambda r: (r.entry.step, _TITLES.get(r.entry.stage, FORWARD))
    )
    passes = {step for step, title in parts if title in (FORWARD, BACKWARD)}
    return [
        Course(title, step, list(map(Point.of, rulings)))
        for (step, title), rulings in parts.items()
        if title in (FORWARD, BACKWARD)
        or step not in passes
        or any(ruling.status is Status.FAIL for ruling in rulings)
    ]
