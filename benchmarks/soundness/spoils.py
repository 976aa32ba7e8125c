"""The ways to spoil a trace.

A spoil is larger than what the report says that it catches, or than a fixed ceiling if that is
less. So a report cannot pass this benchmark by allowing more.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from tracediff.grouping import grouped
from tracediff.judge.model import Ruling, Status
from tracediff.measure.engine import measure
from tracediff.report.figures.sensitivity import brief_steps
from tracediff.report.findings import Findings
from tracediff.trace.dtypes import Array
from tracediff.trace.in_memory import holding
from tracediff.trace.model import Entry, Trace
from tracediff.trace.stages import Stage

Change = Callable[[Array, np.random.Generator], Array]
"""Gives a direction in which to move some values."""

MARGIN = 2
"""The error that a passing value already has may point the other way."""
_CEILINGS = {
    Stage.INPUTS: (1e-4, 0.02),
    Stage.PARAMETERS: (0.1, 0.25),
    Stage.ACTIVATIONS: (0.01, 0.2),
    Stage.LOGITS: (1e-4, 0.15),
    Stage.LOSS: (1e-4, 0.05),
    Stage.GRADIENTS: (0.05, 0.3),
    Stage.OPTIMIZER: (1e-3, 0.3),
    Stage.UPDATES: (0.1, 0.25),
    Stage.RESULTS: (0.01, 0.5),
}
"""The relative errors that must be caught in a full step: in float32, and in half precision."""
_BRIEF_CEILINGS = {
    Stage.INPUTS: _CEILINGS[Stage.INPUTS],
    Stage.LOGITS: (0.02, 0.4),
    Stage.LOSS: (0.005, 0.15),
    Stage.UPDATES: (0.25, 0.5),
}
"""The same in a brief step. A bias has none, since noise alone may move it by its own size."""
_WIDEST_MARGIN = 20
_MOST_DOUBLINGS = 40


def _scale(values: Array, random: np.random.Generator) -> Array:
    return values * float(random.choice([-1, 1]))


def _row(values: Array, random: np.random.Generator) -> Array:
    change = np.zeros_like(values).reshape(-1, *values.shape[-1:])
    change[random.integers(len(change))] = random.standard_normal(change.shape[1:])
    return change.reshape(values.shape)


def _element(values: Array, random: np.random.Generator) -> Array:
    change = np.zeros_like(values)
    change.flat[random.integers(values.size)] = random.choice([-1, 1])
    return change


def _swap(values: Array, random: np.random.Generator) -> Array:
    rows = values.reshape(-1, values.shape[-1]) if values.ndim > 1 else values.reshape(-1)
    swapped, places = rows.copy(), random.integers(len(rows), size=2)
    swapped[places] = rows[places[::-1]]
    return (swapped - rows).reshape(values.shape)


_CHANGES: Mapping[str, Change] = {"scale": _scale, "row": _row, "element": _element, "swap": _swap}
WAYS = (*_CHANGES, "removal")


@dataclass(frozen=True)
class Spoiled:
    trace: Trace
    way: str
    entry: Entry
    error: float = 0.0
    promised: float = 0.0

    def __str__(self) -> str:
        what = f"{self.way} in {self.entry.label} ({self.entry.stage}, step {self.entry.step})"
        return f"{what}: {self.error:.1e}, against {self.promised:.1e}" if self.error else what


class Spoiler:
    def __init__(self, candidate: Trace, findings: Findings, *, is_half: bool) -> None:
        assert findings.sensitivity is not None
        self._trace, self._sensitivity = candidate, findings.sensitivity
        self._is_half = is_half
        self._brief = brief_steps(findings.judgement)
        stored = set(candidate)
        passed = (
            ruling
            for ruling in findings.judgement.rulings
            if ruling.status is Status.PASS and ruling.pair.candidate.entry in stored
            if ruling.pair.is_measurable and ruling.measurement.size
            if not ruling.entry.cached  # A cache is unused, and pairs only while it agrees.
        )
        self._moments = list(grouped(passed, lambda r: (r.entry.step, r.entry.stage)).values())

    def spoil(self, way: str, random: np.random.Generator) -> Spoiled:
        """Every stage of every step is as likely as any other."""
        while True:
            rulings = self._moments[random.integers(len(self._moments))]
            ruling = rulings[random.integers(len(rulings))]
            spoiled = (
                self._removed(ruling) if way == "removal" else self._changed(ruling, way, random)
            )
            if spoiled:
                return spoiled

    def _removed(self, ruling: Ruling) -> Spoiled | None:
        """All of a stage in one step, since what a single value feeds may vouch for it."""
        entry = ruling.pair.candidate.entry
        if entry.optional:  # Not every framework can be asked for its last weights.
            return None
        rest = [e for e in self._trace if (e.step, e.stage) != (entry.step, entry.stage)]
        gone = entry.step if entry.stage is Stage.OPTIMIZER else None
        runs = [run for run in self._trace.optimizer_runs if run.step != gone]
        return Spoiled(replace(self._trace, entries=rest, optimizer_runs=runs), "removal", entry)

    def _changed(self, ruling: Ruling, way: str, random: np.random.Generator) -> Spoiled | None:
        view = ruling.pair.candidate
        stored = view.entry.read()
        values = stored.astype(np.float64)
        if not (change := _CHANGES[way](values, random)).any():
            return None
        promised = self._promised(ruling)
        least = promised * MARGIN * (_WIDEST_MARGIN / MARGIN) ** random.random()
        factor = least * np.linalg.norm(values) / np.linalg.norm(change)
        if is_fixed := way == "swap" or view.dtype.is_exact:
            factor, least = 1.0, promised * MARGIN
        for _ in range(1 if is_fixed else _MOST_DOUBLINGS):
            with np.errstate(all="ignore"):
                entry = holding(
                    view.entry, np.asarray(values + factor * change).astype(stored.dtype)
                )
            # As the comparison sees it: rounded to its type, and without padding.
            error = measure(view, view.replace(entry=entry), ruling.pair.keep).relative_error
            if error > least:
                return Spoiled(self._with(view.entry, entry), way, entry, error, promised)
            factor *= 1.2
        return None

    def _with(self, old: Entry, new: Entry) -> Trace:
        """One value may be the result of one call and the input of others."""

        def changed(entry: Entry) -> Entry:
            is_handed_on = None not in (old.call, entry.call) and entry.step == old.step
            is_same = is_handed_on and (entry.checksum, entry.dtype) == (old.checksum, old.dtype)
            return holding(entry, new.read().reshape(entry.shape)) if is_same else entry

        return replace(self._trace, entries=[new if e is old else changed(e) for e in self._trace])

    def _promised(self, ruling: Ruling) -> float:
        if ruling.pair.candidate.dtype.is_exact:
            return 0.0
        stage = ruling.entry.stage
        is_brief = ruling.entry.step in self._brief and stage is not Stage.RESULTS
        stages = self._sensitivity.brief_steps if is_brief else self._sensitivity.stages
        is_bias = is_brief and stage is Stage.UPDATES and len(ruling.entry.shape) < 2
        ceilings = None if is_bias else (_BRIEF_CEILINGS if is_brief else _CEILINGS).get(stage)
        return min(stages[stage], ceilings[self._is_half] if ceilings else math.inf)
