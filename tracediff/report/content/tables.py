"""The tables about one comparison."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tracediff.align.model import Pair, Unpaired
from tracediff.explain.quantized_context import Block
from tracediff.explain.wording import check_text
from tracediff.grouping import grouped
from tracediff.judge.model import Ruling, Status, Verdict
from tracediff.report.content.pieces import Cell, Prominence, Table
from tracediff.report.content.wording import unpaired_reasons
from tracediff.report.findings import Findings
from tracediff.text import counted, listed

_COLUMNS = {
    Status.FAIL: "failed",
    Status.INHERITED: "inherited",
    Status.EXCUSED: "excused",
    Status.INCONCLUSIVE: "inconclusive",
}
_TONES: dict[str, Verdict] = {
    Status.PASS: Verdict.PASS,
    Status.FAIL: Verdict.FAIL,
    Status.INCONCLUSIVE: Verdict.INCONCLUSIVE,
}
# These always differ or say nothing about the numbers, and reports get pasted in public.
_UNSHOWN_FACTS = ("recorded", "program", "host")
_BLOCK_COLUMNS = 8


def stages(findings: Findings) -> Table:
    summaries = findings.stages.values()
    shown = [
        status
        for status in _COLUMNS
        if status in (Status.FAIL, Status.INHERITED) or any(status in s.statuses for s in summaries)
    ]
    rows: list[list[Cell | str]] = [
        [
            Cell(stage, _TONES.get(summary.mark), about=stage),
            f"{summary.paired:,}",
            *(f"{summary.statuses.get(status, 0):,}" for status in shown),
            f"{summary.reference_only + summary.candidate_only:,}",
        ]
        for stage, summary in findings.stages.items()
    ]
    header = ["stage", "paired", *map(_COLUMNS.__getitem__, shown), "unpaired"]
    return Table("Stages", rows, Prominence.KEY, header=header)


def drift(findings: Findings) -> Table:
    rows = [
        [
            str(row.step),
            *(_figure(loss, ".6g") for loss in (row.reference_loss, row.candidate_loss)),
            *(_figure(error, ".1e") for error in (row.loss_error, row.parameter_error)),
        ]
        for row in findings.drift
    ]
    header = ["step", "reference loss", "candidate loss", "loss drift", "parameter drift"]
    return Table("Drift by step", rows if len(rows) > 1 else [], header=header, is_series=True)


def failing_cases(findings: Findings) -> Table:
    rows: list[list[Cell | str]] = [
        [case.root, Cell(case.name, about=case.culprit), check_text(case.culprit.check)]
        for case in findings.cases
        if case.culprit
    ]
    return Table("Failing cases", rows, header=["in", "case", "first difference"], left=3)


def block(findings: Findings) -> Table:
    title, first = "The first block that differs", findings.first_divergence
    if first is None or (shown := first.block) is None:
        return Table(title, [], header=[])
    (ref, cand), given = shown.codes, shown.input
    places = _telling_places(shown)
    tones = [Verdict.FAIL if ref[n] != cand[n] else None for n in places]
    rows: list[list[Cell | str]] = []
    if given:
        rows.append(["input", "", *(f"{given[n]:.4g}" for n in places)])
    for side, scale, codes in zip(
        ("reference", "candidate"), shown.scales, shown.codes, strict=True
    ):
        cells = (Cell(f"{codes[n]:g}", tone) for n, tone in zip(places, tones, strict=True))
        rows.append([side, f"{scale:.6g}", *cells])
    rows.append(["differs", _mark(shown.scales[0] != shown.scales[1]), *map(_mark, tones)])
    index = ", ".join(":" if axis == shown.axis else str(i) for axis, i in enumerate(shown.start))
    header = [f"block [{index}]", "scale", *(str(shown.start[shown.axis] + n) for n in places)]
    return Table(title, rows, Prominence.LEAD, header=header)


def unloaded(findings: Findings) -> Table:
    pairs = (ruling.pair for ruling in findings.unloaded)
    rows = [[x.candidate.entry.name, x.reference.entry.name, _layout(x)] for x in pairs]
    header = ["not loaded", "seems to be the reference's", "layout"]
    return Table("Weights that are not loaded", rows, header=header, left=3)


def _layout(pair: Pair) -> str:
    """Values that were never loaded cannot show whether a square is transposed."""
    steps = ", ".join(str(step) for view in pair.views for step in view.layout)
    ref, cand = (list(entry.shape) for entry in pair.entries)
    return f"{cand} from {ref}: {steps}" if steps else f"{ref}"


def environments(findings: Findings) -> Table:
    alignment = findings.judgement.alignment
    ref, cand = (dict(_facts(t.environment)) for t in (alignment.reference, alignment.candidate))
    rows = [
        [name, ref.get(name, ""), cand.get(name, "")]
        for name in ref | cand
        if name not in _UNSHOWN_FACTS and ref.get(name) != cand.get(name)
    ]
    header = ["setting", "reference", "candidate"]
    return Table("How the environments differ", rows, Prominence.DETAIL, header=header, left=3)


def unpaired_by_reason(findings: Findings) -> Table:
    reasons = unpaired_reasons(findings.judgement)
    groups = grouped(reasons, lambda item: (item.side, item.entry.stage, reasons[item]))
    rows = [
        [side, stage, why, listed(dict.fromkeys(u.entry.name for u in items), 2), f"{len(items):,}"]
        for (side, stage, why), items in groups.items()
    ]
    header = ["only in", "stage", "why", "names", "tensors"]
    total = counted(len(findings.judgement.unpaired), "tensor")
    return Table("Unpaired", rows, Prominence.DETAIL, header=header, left=4, total=total)


def pairs(title: str, rulings: Iterable[Ruling]) -> Table:
    rows: list[list[Cell | str]] = [
        [
            status_cell(r.status),
            str(r.entry.step),
            r.entry.stage,
            r.entry.label,
            check_text(r.check),
        ]
        for r in rulings
    ]
    header = ["status", "step", "stage", "tensor", "check"]
    return Table(title, rows, Prominence.DETAIL, header=header, left=5)


def unpaired(items: Iterable[Unpaired]) -> Table:
    rows = [
        [item.side, str(item.entry.step), item.entry.stage, item.entry.label, item.reason]
        for item in items
    ]
    header = ["only in", "step", "stage", "tensor", "why"]
    return Table("Each unpaired tensor", rows, Prominence.DETAIL, header=header, left=5)


def status_cell(status: Status) -> Cell:
    return Cell(status, _TONES.get(status))


def _facts(environment: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in environment.items():
        if isinstance(value, Mapping):
            yield from _facts(value, f"{prefix}{name}.")
        elif value is not None:
            text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
            yield f"{prefix}{name}", text


def _telling_places(block: Block) -> list[int]:
    """The largest element, which sets the scale; then those that differ; then their neighbours."""
    ref, cand = block.codes
    places = range(len(ref))
    largest = max(places, key=lambda n: abs((block.input or ref)[n]))
    differing = [n for n in places if ref[n] != cand[n]] or [largest]
    nearest = sorted(places, key=lambda n: (n != largest, min(abs(n - m) for m in differing)))
    return sorted(nearest[:_BLOCK_COLUMNS])


def _mark(differs: object) -> str:
    return "^" if differs else ""


def _figure(value: float | None, spec: str) -> str:
    return "" if value is None else format(value, spec)
