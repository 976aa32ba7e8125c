"""The report as lines for a terminal."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from tracediff.align.model import Alignment
from tracediff.judge.model import Fault, Ruling, Status, Verdict
from tracediff.report.findings import Divergence, Findings
from tracediff.report.layout import labelled, plain, table
from tracediff.text import counted, listed
from tracediff.trace.model import Role

_COLOURS = {Verdict.PASS: "green", Verdict.FAIL: "red", Verdict.INCONCLUSIVE: "yellow"}
_COLUMNS = {
    Status.FAIL: "failed",
    Status.INHERITED: "inherited",
    Status.EXCUSED: "excused",
    Status.INCONCLUSIVE: "inconclusive",
}
_MOST_FAULTS = 4
_MOST_NOTES = 6
_MOST_STEPS = 8
_BLANK = Text()


def lines(findings: Findings, *, verbose: bool = False) -> Iterator[Text]:
    sections = (
        _headline(findings),
        _details(findings),
        _stages(findings),
        _drift(findings, verbose),
        _notes(findings, verbose),
        _tensors(findings) if verbose else (),
        _unpaired(findings) if verbose else (),
    )
    for number, section in enumerate(filter(None, map(list, sections))):
        yield from [_BLANK, *section] if number else section


def _headline(findings: Findings) -> Iterator[Text]:
    judgement, coverage = findings.judgement, findings.coverage
    if findings.divergences:
        first = findings.divergences[0][1]
        summary = f"first divergence in {first.reference}  ({first.stage}, step {first.step})"
    elif judgement.gaps:
        summary = judgement.gaps[0].problem
    else:
        pairs = counted(coverage["paired"], "pair")
        summary = (
            f"no difference in {pairs} of tensors ({counted(coverage['elements'], 'element')})"
        )
    verdict = judgement.verdict
    yield Text.assemble((verdict.upper(), f"bold {_COLOURS[verdict]}"), "  ", plain(summary))


def _details(findings: Findings) -> Iterator[Text]:
    judgement = findings.judgement
    if findings.divergences:
        yield from _first_fault(*findings.divergences[0], judgement.alignment)
        others = findings.divergences[1:]
        for fault, other in others[:_MOST_FAULTS]:
            where = f"{other.reference} ({other.stage}, step {other.step})"
            yield labelled("also", f"{where}: {other.cause or fault.ruling.check}")
        if len(others) > _MOST_FAULTS:
            yield labelled("also", f"{len(others) - _MOST_FAULTS:,} more; -v lists every tensor")
    elif judgement.verdict is Verdict.PASS:
        yield from _margins(findings)
    for gap in judgement.gaps[0 if findings.divergences else 1 :]:
        yield labelled("also", gap.problem)
    if command := findings.next_command:
        yield labelled("next", command)


def _first_fault(fault: Fault, divergence: Divergence, alignment: Alignment) -> Iterator[Text]:
    if divergence.candidate != divergence.reference:
        yield labelled("candidate", divergence.candidate)
    if agreeing := [r for r in fault.agreeing if r.entry.role is not Role.INPUT] or fault.agreeing:
        names = listed(dict.fromkeys(_short(r, fault, alignment) for r in agreeing[-4:]))
        error = max(ruling.measurement.typical_row for ruling in agreeing[-4:])
        yield labelled("agree", f"{names}: error {error:.1e}", "green")
    yield labelled(
        "differs", f"{_short(fault.ruling, fault, alignment)}: {fault.ruling.check}", "red"
    )
    for label, text in (
        ("where", divergence.where),
        ("likely", divergence.cause),
        ("evidence", divergence.evidence),
        ("source", divergence.source),
    ):
        if text:
            yield labelled(label, text)


def _margins(findings: Findings) -> Iterator[Text]:
    if closest := findings.closest_call:
        yield labelled("closest", f"{closest.entry.label}: {closest.check}")
    if sensitivity := findings.sensitivity:
        usual, largest = f"{sensitivity.usual:.1e}", f"{sensitivity.largest:.1e}"
        everywhere = "" if usual == largest else f", and of {largest} in any"
        yield labelled("catches", f"a relative error of {usual} in most tensors{everywhere}")
    elif any(ruling.tolerance.is_explicit for ruling in findings.judgement.rulings):
        yield labelled("catches", "any error beyond the given tolerances")


def _stages(findings: Findings) -> Iterator[Text]:
    summaries = findings.stages.values()
    shown = [
        status
        for status in _COLUMNS
        if status in (Status.FAIL, Status.INHERITED) or any(status in s.statuses for s in summaries)
    ]
    rows = [
        [
            plain(stage, _COLOURS[summary.verdict]),
            f"{summary.paired:,}",
            *(f"{summary.statuses.get(status, 0):,}" for status in shown),
            f"{summary.reference_only + summary.candidate_only:,}",
        ]
        for stage, summary in findings.stages.items()
    ]
    if rows:
        yield from table(["stage", "paired", *map(_COLUMNS.__getitem__, shown), "one-sided"], rows)


def _drift(findings: Findings, verbose: bool) -> Iterator[Text]:
    steps = findings.drift
    if len(steps) < 2:
        return
    if len(steps) > _MOST_STEPS and not verbose:
        last = len(steps) - 1
        steps = [steps[round(n * last / (_MOST_STEPS - 1))] for n in range(_MOST_STEPS)]
    rows = [
        [
            row.step,
            *(_figure(loss, ".6g") for loss in (row.reference_loss, row.candidate_loss)),
            *(_figure(error, ".1e") for error in (row.loss_error, row.parameter_error)),
        ]
        for row in steps
    ]
    header = ["step", "reference loss", "candidate loss", "loss drift", "parameter drift"]
    yield from table(header, rows)


def _notes(findings: Findings, verbose: bool) -> Iterator[Text]:
    notes: Sequence[str] = findings.notes
    if len(notes) > _MOST_NOTES and not verbose:
        notes = [*notes[:_MOST_NOTES], f"{len(notes) - _MOST_NOTES:,} more; -v shows them all"]
    return (labelled("note", note) for note in notes)


def _tensors(findings: Findings) -> Iterator[Text]:
    rows = [
        [r.status, r.entry.step, r.entry.stage, r.entry.label, r.check]
        for r in findings.judgement.rulings
    ]
    return table(["status", "step", "stage", "tensor", "check"], rows, left=5) if rows else iter(())


def _unpaired(findings: Findings) -> Iterator[Text]:
    rows = [
        [item.side, item.entry.step, item.entry.stage, item.entry.label, item.reason]
        for item in findings.judgement.unpaired
    ]
    return table(["only in", "step", "stage", "tensor", "why"], rows, left=5) if rows else iter(())


def _short(ruling: Ruling, fault: Fault, alignment: Alignment) -> str:
    """A tensor's name as seen from the blamed module."""
    entry = ruling.entry
    if fault.calls is None:
        is_its_own = ruling is fault.ruling or entry.role is Role.NAMED
        return entry.label if is_its_own else entry.slot or entry.stage
    module = fault.calls[0].path
    if any(call.is_anonymous for call in alignment.reference.lineage(entry.call)):
        entry, module = ruling.pair.candidate.entry, fault.calls[1].path
    return entry.label.removeprefix(f"{module}.").removeprefix(f"{module}:").replace(":", " ")


def _figure(value: float | None, spec: str) -> str:
    return "" if value is None else format(value, spec)
