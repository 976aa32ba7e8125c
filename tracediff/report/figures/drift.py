"""How two training runs move apart, step by step."""

import math
from dataclasses import dataclass

from tracediff.grouping import grouped
from tracediff.judge.model import Judgement, Ruling
from tracediff.trace.model import Role
from tracediff.trace.stages import Stage


@dataclass(frozen=True)
class Drift:
    step: int
    reference_loss: float | None
    candidate_loss: float | None
    loss_error: float | None
    parameter_error: float | None
    """Of all the parameters together, after the step's update."""


def drift_by_step(judgement: Judgement) -> list[Drift]:
    steps = grouped(judgement.rulings, lambda ruling: ruling.entry.step)
    rows = [_drift(step, rulings) for step, rulings in steps.items()]
    return [row for row in rows if (row.loss_error, row.parameter_error) != (None, None)]


def _drift(step: int, rulings: list[Ruling]) -> Drift:
    measurable = [ruling for ruling in rulings if ruling.pair.is_measurable]
    losses = [r for r in measurable if r.entry.stage is Stage.LOSS and r.pair.reference.size == 1]
    updates = [
        ruling.measurement
        for ruling in measurable
        if ruling.entry.stage is Stage.UPDATES
        and ruling.entry.role not in (Role.BUFFER, Role.SETTING, Role.WEIGHT_SAMPLE)
    ]
    error = math.hypot(*(m.error_size * math.sqrt(m.elements) for m in updates))
    size = math.hypot(*(m.size * math.sqrt(m.elements) for m in updates))
    parameter_error = error / size if size else None
    if not losses:
        return Drift(step, None, None, None, parameter_error)
    loss = losses[-1]
    ref, cand = (
        float(view.read().real.reshape(())) for view in (loss.pair.reference, loss.pair.candidate)
    )
    return Drift(step, ref, cand, loss.measurement.relative_error, parameter_error)
