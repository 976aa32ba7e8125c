"""What a reader should know besides the verdict: what was excused, masked or not captured."""

from collections.abc import Iterator
from itertools import islice

from tracediff.align.model import UnpairedKind
from tracediff.grouping import grouped
from tracediff.judge.context import GIVEN
from tracediff.judge.excuses.ties import is_by_chance
from tracediff.judge.gaps import identical_files
from tracediff.judge.model import Judgement, Reason, Status, Verdict
from tracediff.judge.noise.precision import is_low, is_upcast
from tracediff.measure.engine import measure
from tracediff.report.content.archive_notes import notes_on_archives
from tracediff.report.content.wording import (
    excuse_text,
    mismatch_text,
    reason_text,
    unpaired_reasons,
)
from tracediff.report.figures.sensitivity import brief_steps
from tracediff.text import counted, listed
from tracediff.trace.stages import Stage


def notes_on(judgement: Judgement) -> Iterator[str]:
    alignment = judgement.alignment
    yield from alignment.warnings
    if judgement.loss_scale:
        yield excuse_text(judgement.loss_scale)
    if judgement.config_path:
        yield f"the settings in {judgement.config_path} apply"
    yield from (f"the tolerance for {x} matches no tensor" for x in judgement.idle_tolerances)
    if judgement.is_noise_measured:
        yield "the allowances come from the reference's measured noise"
    yield from notes_on_archives(judgement)
    if identical := identical_files(alignment):
        yield f"not read, but the same byte for byte: {listed(identical)}"
    excused = (r for r in judgement.rulings if r.excuse and r.excuse.reason is not Reason.UNPROVEN)
    for reason, rulings in grouped(excused, reason_text).items():
        names = dict.fromkeys(ruling.entry.path or ruling.entry.name for ruling in rulings)
        yield f"excused {listed(names, 2)}: {reason}"
    yield from _other_quantities(judgement)
    ambiguous = (item for item in judgement.unpaired if item.kind is UnpairedKind.AMBIGUOUS)
    if first := next(ambiguous, None):
        yield f"{first.entry.name} is {first.reason}; pair it in the config"
    yield from map(mismatch_text, islice(filter(is_by_chance, alignment.token_mismatches), 2))
    yield from _logic_or_precision(judgement)
    yield from _lone_results(judgement)
    yield from _lone_losses(judgement)
    yield from _masking(judgement)
    yield from _brief_steps(judgement)
    if judgement.ignored:
        yield f"ignored {counted(judgement.ignored, 'tensor')}, as configured"
    for side, trace in (("reference", alignment.reference), ("candidate", alignment.candidate)):
        yield from (f"{side}: {note}" for note in trace.notes)


def _other_quantities(judgement: Judgement) -> Iterator[str]:
    excused = {pair.reference.entry for pair in judgement.other_quantities}
    reasons = {x.entry: why for x, why in unpaired_reasons(judgement).items() if x.entry in excused}
    for reason, entries in grouped(reasons, reasons.get).items():
        names = dict.fromkeys(entry.name for entry in entries)
        yield f"left {listed(names, 2)} unpaired: {reason}"


def _logic_or_precision(judgement: Judgement) -> Iterator[str]:
    if not is_upcast(judgement.alignment.candidate):
        return
    computed = (r for r in judgement.rulings if r.entry.stage not in GIVEN)
    halves = [ruling for ruling in computed if is_low(ruling.eps)]
    first = judgement.divergences[0].ruling if judgement.divergences else None
    if first and first not in halves and first.status is Status.FAIL:
        yield "this is wrong logic: the candidate was run in float32, and still differs"
    elif halves:
        names = listed(dict.fromkeys(ruling.entry.name for ruling in halves), 2)
        yield f"in spite of --upcast, one side has half precision in {names}"
    elif judgement.verdict is Verdict.PASS:
        yield "the logic agrees in float32"


def _lone_results(judgement: Judgement) -> Iterator[str]:
    compared = {e.checksum for ruling in judgement.rulings for e in ruling.pair.entries}
    results = (
        item
        for item in judgement.unpaired
        if item.entry.stage is Stage.LOGITS
        # It may have been compared under another name: as a filled buffer, or a layer's output.
        and not (item.entry.checksum and item.entry.checksum in compared)
    )
    for side, items in grouped(results, lambda item: item.side).items():
        names = listed(dict.fromkeys(item.entry.name for item in items))
        yield f"{side}: these results of the model are unpaired: {names}"


def _lone_losses(judgement: Judgement) -> Iterator[str]:
    sides = {item.side for item in judgement.unpaired if item.entry.stage is Stage.LOSS}
    if len(sides) == 2 and all(r.entry.stage is not Stage.LOSS for r in judgement.rulings):
        yield "no loss was compared: the two sides have different numbers of them in a step"


def _masking(judgement: Judgement) -> Iterator[str]:
    masked = [ruling for ruling in judgement.rulings if ruling.measurement.masked]
    if not masked:
        return
    count = counted(sum(ruling.measurement.masked for ruling in masked), "element")
    text = f"left out {count} at padded or masked positions"
    last = masked[-1]
    whole = measure(last.pair.reference, last.pair.candidate)
    differs = last.status.agrees and whole.worst_row > max(0.1, 4 * last.measurement.worst_row)
    yield (
        f"{text}; {last.entry.name} differs there, so make sure that it is padding"
        if differs
        else text
    )


def _brief_steps(judgement: Judgement) -> Iterator[str]:
    if steps := brief_steps(judgement):
        is_brief = judgement.alignment.keeps_briefs
        kept = "only inputs, results and a loss" if is_brief else "only a loss"
        yield f"{counted(len(steps), 'step')} had {kept}; record with --steps to check them in full"
