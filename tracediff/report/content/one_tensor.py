"""What a report says about one pair of tensors, for `--tensor` and for the page."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches

from tracediff.align.model import Alignment, Unpaired
from tracediff.config.tolerances import name_matches
from tracediff.errors import TracediffError
from tracediff.explain.wording import check_text
from tracediff.judge.model import Judgement, Ruling, Verdict
from tracediff.measure.view import View
from tracediff.report.content.pieces import Line, Prominence, Table
from tracediff.report.content.wording import allowance_text, extent_text, reason_text
from tracediff.report.figures.inspection import Inspection
from tracediff.text import counted
from tracediff.trace.model import Entry, Trace


def named(judgement: Judgement, name: str) -> list[Ruling | Unpaired]:
    """The tensors that either side calls `name`, or else those of a module or a glob."""
    sides: dict[Ruling | Unpaired, Sequence[Entry]] = {r: r.pair.entries for r in judgement.rulings}
    sides |= {item: [item.entry] for item in judgement.unpaired}
    sides |= {
        Unpaired("reference", pair.reference.entry, f"it needs full tensors: {why}"): pair.entries
        for pair, why in judgement.unmeasured.items()
    }
    for matches in (
        lambda entry: entry.label == name,
        lambda entry: entry.path == name,
        lambda entry: name_matches(entry, name),
    ):
        if found := [item for item, entries in sides.items() if any(map(matches, entries))]:
            return found
    return []


def no_such_tensor(judgement: Judgement, name: str) -> TracediffError:
    labels = {entry.label for ruling in judgement.rulings for entry in ruling.pair.entries}
    nearest = get_close_matches(name, labels, n=1)
    way_out = f"Did you mean {nearest[0]!r}?" if nearest else "-v lists those that were."
    return TracediffError(f"--tensor: nothing called {name!r} was compared. {way_out}")


def pair_lines(ruling: Ruling, alignment: Alignment) -> Iterator[Line]:
    pair, measured = ruling.pair, ruling.measurement
    for check in ruling.checks:
        tone = Verdict.PASS if check.holds else Verdict.FAIL
        yield Line("within" if check.holds else "beyond", check_text(check), tone)
    for terms in dict.fromkeys(filter(None, map(allowance_text, ruling.checks))):
        yield Line("allowed", terms)
    if reason := reason_text(ruling):
        yield Line("because", reason)
    if ruling.excuse:
        yield Line("covers", extent_text(ruling.excuse))
    if pair.is_measurable and measured.elements:
        figures = {"max_abs": measured.max_abs, "mean_abs": measured.mean_abs}
        figures |= {} if measured.rel_l2 is None else {"rel_l2": measured.rel_l2}
        parts = [f"{name} {value:.3g}" for name, value in figures.items()]
        parts += [] if measured.cosine is None else [f"cosine {measured.cosine:.6g}"]
        basis = ", where both sides are finite" if measured.unequal_non_finite else ""
        basis += "; estimated from a sketch" if pair.is_sampled else ""
        yield Line("error", ", ".join(parts) + basis)
        masked = f", and {measured.masked:,} masked" if measured.masked else ""
        sizes = f"rms {measured.reference_size:.4g} against {measured.candidate_size:.4g}"
        yield Line("values", f"{counted(measured.elements, 'element')}{masked}; {sizes}")
    yield from _side("reference", pair.reference, alignment.reference)
    yield from _side("candidate", pair.candidate, alignment.candidate)
    yield Line("paired by", pair.evidence)


def unpaired_lines(item: Unpaired, alignment: Alignment) -> Iterator[Line]:
    yield Line("because", item.reason)
    trace = alignment.reference if item.side == "reference" else alignment.candidate
    yield from _side(item.side, View(item.entry), trace)


def worst_elements(inspection: Inspection) -> Table:
    rows = [
        [str(list(e.index)), _value(e.reference), _value(e.candidate), f"{e.error:.3g}"]
        for e in inspection.worst
    ]
    header = ["index", "reference", "candidate", "error"]
    return Table("Worst elements", rows, Prominence.KEY, header=header)


def _side(side: str, view: View, trace: Trace) -> Iterator[Line]:
    entry = view.entry
    kind = "absent" if entry.absent else f"{entry.dtype} {list(entry.shape)}"
    yield Line(side, f"{entry.label}  {kind}", is_code=True)
    if view.layout:
        yield Line("layout", ", ".join(map(str, view.layout)), is_code=True)
    if entry.call is not None and (source := trace.calls[entry.call].source):
        yield Line("source", source, is_code=True)


def _value(value: complex) -> str:
    return str(value) if isinstance(value, int) else f"{value:.8g}"
