"""How small an error a comparison would have caught."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import filterfalse
from statistics import median

from tracediff.grouping import grouped
from tracediff.judge.model import Judgement, Quantity, Ruling, Status
from tracediff.judge.noise.forward import ceiling_of_estimates
from tracediff.trace.stages import COMPUTED, Stage


@dataclass(frozen=True)
class Sensitivity:
    usual: float
    largest: float
    """The relative errors that the tensors of the forward pass were allowed."""
    stages: Mapping[Stage, float]
    """The largest in each stage, in the steps that were kept in full."""
    brief_steps: Mapping[Stage, float]
    """The same in the other steps."""


def sensitivity_of(judgement: Judgement) -> Sensitivity | None:
    brief = brief_steps(judgement)
    judged = [r for r in judgement.rulings if r.catches is not None]
    later = [r for r in judged if r.entry.step in brief and r.entry.stage is not Stage.RESULTS]
    full = [*filterfalse(set(later).__contains__, judged)] or judged
    by_error = [ruling for ruling in full if ruling.checks[0].quantity is Quantity.ERROR]
    forward = [ruling for ruling in by_error if ruling.entry.stage in COMPUTED]
    if not (allowances := [ruling.checks[0].allowed for ruling in forward or by_error]):
        return None
    # A gain for code that magnifies error is estimated only once an error comes near its limit.
    of_calls = (r for r in forward if r.entry.call is not None and r.noise is None)
    largest = max([*allowances, *(ceiling_of_estimates(ruling.eps) for ruling in of_calls)])
    return Sensitivity(median(allowances), largest, _by_stage(full), _by_stage(later))


def brief_steps(judgement: Judgement) -> set[int]:
    """Those of which a side kept no more than the loss, and its models' inputs and results."""
    steps = grouped(judgement.rulings, lambda ruling: ruling.entry.step)
    brief = {step for step, rs in steps.items() if all(r.entry.stage is Stage.LOSS for r in rs)}
    for trace in (judgement.alignment.reference, judgement.alignment.candidate):
        calls = grouped(trace.calls.values(), lambda call: call.step)
        brief |= {step for step, (first, *_) in calls.items() if first.brief}
    return brief if len(brief) < len(steps) else set()


def _by_stage(rulings: list[Ruling]) -> dict[Stage, float]:
    passed = grouped((r for r in rulings if r.status is Status.PASS), lambda r: r.entry.stage)
    return {
        stage: max(ruling.catches or 0.0 for ruling in passed[stage])
        for stage in Stage
        if stage in passed
    }
