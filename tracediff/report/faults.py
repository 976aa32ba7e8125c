"""Groups the places that differ by their cause, so that one thing to fix is one fault."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from tracediff.align.names import without_numbers
from tracediff.align.side import belongs_to_weight
from tracediff.explain.diagnosis import Diagnosis, diagnose
from tracediff.explain.lines import BlamedLines
from tracediff.explain.quantized_context import Block
from tracediff.grouping import grouped
from tracediff.judge.model import Divergence, Judgement
from tracediff.progress import progress
from tracediff.text import counted
from tracediff.trace.operations import Graph
from tracediff.trace.stages import Stage

_ALWAYS_DIAGNOSED = 12
_MOST_DIAGNOSED, _MOST_ELEMENTS = 100, 1 << 22
"""Beyond the first few, only this many places are diagnosed, with this many elements in all."""
_OF_AN_OPTIMIZER = (Stage.OPTIMIZER, Stage.UPDATES)
_NOUNS = {Stage.OPTIMIZER: "optimizer states"}


@dataclass(frozen=True)
class Explanation:
    """A divergence in words, as JSON has it. The names are of the module or parameter to blame."""

    stage: Stage
    step: int
    reference: str
    candidate: str | None
    cause: str | None = None
    kind: str | None = None
    """A short name for the cause, such as `position` or `optimizer`."""
    evidence: str | None = None
    where: str | None = None
    source: str | None = None
    block: Block | None = None
    """For quantised tensors, the first block that differs."""
    ranks: Sequence[int] = ()
    """The ranks at fault, if there are others that are not."""
    lines: BlamedLines = field(default_factory=BlamedLines)
    also: Sequence[str] = ()
    """The reference's other modules or parameters with the same fault."""
    extent: str | None = None
    """If there are any, how many in words, such as `36 of 38 updates of step 0`."""


_Line = tuple[str, int]
Place = tuple[Divergence, Explanation]


@dataclass(frozen=True)
class Places:
    every: Sequence[Place]
    by_cause: Sequence[Place]
    """The first place of each thing to fix."""

    @classmethod
    def of(cls, judgement: Judgement) -> "Places":
        diagnoses = _diagnoses(judgement)
        every = [
            (divergence, _explanation(divergence, diagnoses.get(divergence)))
            for divergence in judgement.divergences
        ]
        votes = Counter((found.cause, line) for _, found in every for line in _lines(found))
        causes = {f: _cause(f, found, votes) for f, found in every if f in diagnoses}
        alike = grouped(causes, _symptom)

        def cause(place: Place) -> Hashable:
            """A place that was not diagnosed goes with its like, if those have but one cause."""
            divergence, symptom = place[0], _symptom(place[0])
            known = {causes[other] for other in alike.get(symptom, ())}
            return causes.get(divergence) or (known.pop() if len(known) == 1 else symptom)

        return cls(every, [_joined(group, judgement) for group in grouped(every, cause).values()])


def _diagnoses(judgement: Judgement) -> dict[Divergence, Diagnosis]:
    """The first of each symptom goes before any repeat."""
    if not judgement.divergences:
        return {}
    alike = grouped(judgement.divergences, _symptom).values()
    repeats = {divergence: n for faults in alike for n, divergence in enumerate(faults)}
    chosen, elements = [], 0
    for number, divergence in enumerate(sorted(judgement.divergences, key=repeats.__getitem__)):
        elements += divergence.ruling.entry.size * (number >= _ALWAYS_DIAGNOSED)
        if number < _MOST_DIAGNOSED and elements <= _MOST_ELEMENTS:
            chosen.append(divergence)
    graphs = Graph(judgement.alignment.reference), Graph(judgement.alignment.candidate)
    found = {}
    with progress("Diagnosing", len(chosen)) as advance:
        for divergence in chosen:
            found[divergence] = diagnose(divergence, judgement, graphs)
            advance(1)
    return found


def _explanation(divergence: Divergence, diagnosis: Diagnosis | None) -> Explanation:
    diagnosis = diagnosis or Diagnosis(None, None)
    cause = diagnosis.cause
    return Explanation(
        stage=divergence.ruling.entry.stage,
        step=divergence.ruling.entry.step,
        reference=divergence.reference,
        candidate=divergence.candidate,
        cause=cause.text if cause else None,
        kind=cause.kind if cause else None,
        evidence=cause.evidence if cause else None,
        where=diagnosis.where,
        block=diagnosis.block,
        ranks=diagnosis.ranks,
        source=divergence.source or None,
        lines=diagnosis.lines,
    )


def _symptom(divergence: Divergence) -> Hashable:
    """The same for one place in every layer, and for all that one optimizer does in a step."""
    ruling = divergence.ruling
    is_optimized = ruling.entry.stage in _OF_AN_OPTIMIZER and belongs_to_weight(ruling.entry)
    place = ruling.entry.step if is_optimized else without_numbers(divergence.reference)
    return ruling.status, ruling.entry.stage, place


def _lines(found: Explanation) -> list[_Line]:
    """A parameter's line is only where it is used, and not where it went wrong."""
    lines = () if found.stage is Stage.PARAMETERS else found.lines.candidate[:3]
    return [(line.file, line.line) for line in lines]


def _cause(
    divergence: Divergence, found: Explanation, votes: Counter[tuple[str | None, _Line]]
) -> Hashable:
    """Of its likeliest lines, it goes by the one that most places with its cause name too."""
    line = max(_lines(found), key=lambda line: votes[found.cause, line], default=None)
    if found.cause is None:
        return _symptom(divergence), line, without_numbers(found.where or "").partition(";")[0]
    # On one line, a factor of 1.21 and one of 1.22 are the same mistake.
    cause = without_numbers(found.cause) if line else found.cause
    return divergence.ruling.status, found.stage, cause, line


def _joined(group: Sequence[Place], judgement: Judgement) -> Place:
    (divergence, first), *others = group
    if not others:
        return divergence, first
    also = [other.reference for _, other in others]
    return divergence, replace(first, also=also, extent=_extent(group, judgement))


def _extent(group: Sequence[Place], judgement: Judgement) -> str:
    divergence, first = group[0]
    if divergence.calls:
        return counted(len(group), "module")
    if not belongs_to_weight(divergence.ruling.entry) or any(
        d.step != first.step for _, d in group
    ):
        return counted(len(group), "tensor")
    names = {found.reference for _, found in group}
    rulings = [
        ruling
        for ruling in judgement.rulings
        if (ruling.entry.stage, ruling.entry.step) == (first.stage, first.step)
        if belongs_to_weight(ruling.entry)
    ]
    count = sum(r.status is divergence.ruling.status and r.entry.path in names for r in rulings)
    noun = _NOUNS.get(first.stage, first.stage)
    return f"{count:,} of {len(rulings):,} {noun} of step {first.step}"
