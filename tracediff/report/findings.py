"""The report: every figure that any format shows is worked out here."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from tracediff.explain.unloaded import unloaded_weights
from tracediff.judge.frontier import Frontier, unfinished_at
from tracediff.judge.model import Gap, Judgement, Reason, Ruling, Status, Verdict
from tracediff.report.content.advice import next_command, with_weights
from tracediff.report.content.notes import notes_on
from tracediff.report.content.progress import how_far, name_of, what_is_next
from tracediff.report.content.wording import gap_text
from tracediff.report.faults import Explanation, Place, Places
from tracediff.report.figures.cases import CaseRow, cases_of, in_common
from tracediff.report.figures.courses import Course, courses_of
from tracediff.report.figures.drift import Drift, drift_by_step
from tracediff.report.figures.predictions import (
    Predictions,
    is_hidden_by_quantization,
    predictions_of,
)
from tracediff.report.figures.sensitivity import Sensitivity, sensitivity_of
from tracediff.trace.model import Entry
from tracediff.trace.stages import Stage

UNPAIRED = "unpaired"

ExperimentName = Literal["first runs", "replay", "noise", "text", "accuracy", "weights", "inputs"]


@dataclass(frozen=True)
class StageSummary:
    verdict: Verdict
    statuses: Mapping[Status, int]
    reference_only: int
    candidate_only: int
    has_fault: bool
    """Whether one starts here. A stage that only inherits has the verdict `fail` too."""

    @property
    def mark(self) -> str:
        if self.verdict is Verdict.FAIL and not self.has_fault:
            return Status.INHERITED
        return UNPAIRED if self.verdict is Verdict.PASS and not self.paired else self.verdict

    @property
    def paired(self) -> int:
        return sum(self.statuses.values())


@dataclass(frozen=True)
class Experiment:
    """What one step of a check showed, as JSON has it."""

    name: ExperimentName
    verdict: Verdict | None
    """That of the comparison which followed it. None if it could not run."""
    summary: str


@dataclass(frozen=True, eq=False)
class Findings:
    judgement: Judgement = field(repr=False)
    experiments: Sequence[Experiment] = ()
    """The runs of a check, if it made more than the first two."""
    is_partial: bool = False
    """Whether the candidate is to be judged only as far as it goes."""
    programs: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By a trace's path, its program with the arguments that the trace hides. Only for a screen."""
    again: str | None = None
    """The command that repeats a check without running its reference."""

    @cached_property
    def verdict(self) -> Verdict:
        return Verdict.PASS if self.is_partial and self.unfinished else self.judgement.verdict

    @cached_property
    def unfinished(self) -> Frontier | None:
        """Where the candidate stops, if it is right up to there."""
        return unfinished_at(self.judgement)

    @property
    def gaps(self) -> Sequence[Gap]:
        """That a port is unfinished accounts for all that it surely lacks."""
        is_settled = self.unfinished and self.verdict is not Verdict.INCONCLUSIVE
        return () if is_settled else self.judgement.gaps

    @property
    def divergences(self) -> Sequence[Place]:
        """Every place where a difference starts."""
        return self._places.every

    @property
    def faults(self) -> Sequence[Place]:
        """One for each thing to fix."""
        places = self._places.by_cause
        if self._has_passed("weights") and self.unloaded:  # So all the rest follows from those.
            return [x for x in places if x[0].ruling.entry.stage is Stage.PARAMETERS] or places
        return places

    @property
    def first_divergence(self) -> Explanation | None:
        return self.faults[0][1] if self.faults else next(self.gap_faults, None)

    @property
    def gap_faults(self) -> Iterator[Explanation]:
        """What is wrong though no pair differs, such as a tensor that the candidate lacks."""
        if frontier := self.unfinished:
            call, reference = frontier.next, self.judgement.alignment.reference
            cause = f"the port is unfinished: {how_far(frontier)}"
            evidence = f"next is {what_is_next(frontier, reference)}"
            place = Stage.ACTIVATIONS, call.step, name_of(call), None
            yield Explanation(*place, cause, "unfinished", evidence)
        for gap in self.gaps:
            if (entry := gap.entry) is not None and gap.verdict is Verdict.FAIL:
                name = entry.path or entry.name
                kind = gap.broken_rule.quantity.value if gap.broken_rule else "missing"
                partner = name if gap.broken_rule else None
                yield Explanation(entry.stage, entry.step, name, partner, gap_text(gap), kind)

    @cached_property
    def stages(self) -> Mapping[Stage, StageSummary]:
        judgement = self.judgement
        alone = Counter((item.entry.stage, item.side) for item in judgement.unpaired)
        faulty = {r.entry.stage for r in judgement.rulings if r.status is Status.FAIL}
        faulty |= {found.stage for found in self.gap_faults}
        summaries = {
            stage: StageSummary(
                judgement.ledger.of_stage(stage).verdict,
                Counter(r.status for r in judgement.rulings if r.entry.stage is stage),
                alone[stage, "reference"],
                alone[stage, "candidate"],
                stage in faulty,
            )
            for stage in Stage
        }
        return {
            k: s for k, s in summaries.items() if s.paired or s.reference_only or s.candidate_only
        }

    @cached_property
    def coverage(self) -> Mapping[str, int]:
        measured = [ruling.measurement for ruling in self.judgement.rulings]
        return {
            "paired": len(measured),
            "reference_only": sum(stage.reference_only for stage in self.stages.values()),
            "candidate_only": sum(stage.candidate_only for stage in self.stages.values()),
            "ignored": self.judgement.ignored,
            "elements": sum(m.elements for m in measured),
            "masked_elements": sum(m.masked for m in measured),
        }

    @cached_property
    def sensitivity(self) -> Sensitivity | None:
        return sensitivity_of(self.judgement)

    @property
    def closest_call(self) -> Ruling | None:
        """The passing pair that used the most of its allowance."""
        passed = (r for r in self.judgement.rulings if r.status is Status.PASS and r.check.share)
        return max(passed, key=lambda ruling: ruling.check.share, default=None)

    @cached_property
    def unloaded(self) -> Sequence[Ruling]:
        """The weights that the candidate has not loaded."""
        return () if self.verdict is Verdict.PASS else unloaded_weights(self.judgement)

    @cached_property
    def unproven(self) -> Sequence[Entry]:
        """The reference's results that differ, but that may not follow from the model."""
        return [r.entry for r in self.judgement.rulings if r.is_excused_as(Reason.UNPROVEN)]

    @cached_property
    def kernels_ran_on(self) -> Mapping[str, Sequence[str]]:
        """For each side that knows it: a simulator, or which kind of device."""
        alignment = self.judgement.alignment
        sides = {"reference": alignment.reference, "candidate": alignment.candidate}
        return {side: trace.kernels_ran_on for side, trace in sides.items() if trace.kernels_ran_on}

    @cached_property
    def cases(self) -> Sequence[CaseRow]:
        return cases_of(self.judgement)

    @cached_property
    def failing_cases_have(self) -> str | None:
        return in_common(self.cases)

    @cached_property
    def predictions(self) -> Sequence[Predictions]:
        return predictions_of(self.judgement)

    @cached_property
    def courses(self) -> Sequence[Course]:
        return courses_of(self.judgement)

    @cached_property
    def drift(self) -> Sequence[Drift]:
        return drift_by_step(self.judgement)

    @cached_property
    def notes(self) -> Sequence[str]:
        notes = [] if self.unfinished else list(notes_on(self.judgement))
        is_hidden = is_hidden_by_quantization(self.judgement) and not self._is_confirmed
        hidden = (
            "the noise of quantisation could hide a fault here; `replay --isolate` sets it aside"
        )
        return [hidden, *notes] if is_hidden else notes

    @property
    def next_command(self) -> str | None:
        if self._is_confirmed or self.unfinished:
            return None
        is_widespread = any(found.also for _, found in self.faults[:1])
        if self.unloaded:
            return None if self.experiments else with_weights(self._with_programs)
        return next_command(self._with_programs, is_widespread=is_widespread)

    @property
    def _with_programs(self) -> Judgement:
        alignment = self.judgement.alignment
        reference, candidate = (
            replace(x, environment={**x.environment, "program": list(self.programs[x.path])})
            if x.path in self.programs
            else x
            for x in alignment.traces
        )
        alignment = replace(alignment, reference=reference, candidate=candidate)
        return replace(self.judgement, alignment=alignment)

    @property
    def _is_confirmed(self) -> bool:
        """Whether a replay has found no fault, so that there is no use in advising one."""
        return self._has_passed("replay")

    def _has_passed(self, experiment: ExperimentName) -> bool:
        return any(x.name == experiment and x.verdict is Verdict.PASS for x in self.experiments)

    @cached_property
    def _places(self) -> Places:
        return Places((), ()) if self.unfinished else Places.of(self.judgement)
