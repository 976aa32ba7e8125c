"""What a reader should know besides the verdict: what was excused, masked or not captured."""

from collections.abc import Iterator

from tracediff.align.side import grouped
from tracediff.judge.model import Judgement, Status
from tracediff.judge.precision import declared_eps
from tracediff.text import counted, listed


def notes_on(judgement: Judgement) -> Iterator[str]:
    alignment = judgement.alignment
    yield from judgement.warnings
    excused = (ruling for ruling in judgement.rulings if ruling.status is Status.EXCUSED)
    for reason, rulings in grouped(excused, lambda ruling: ruling.reason).items():
        names = dict.fromkeys(ruling.entry.path or ruling.entry.name for ruling in rulings)
        yield f"excused {listed(names, 2)}: {reason}"
    boundaries = (u for u in judgement.unpaired if u.reason.startswith("not the same quantity"))
    ours = (item for item in boundaries if item.side == "reference")
    for reason, items in grouped(ours, lambda item: item.reason).items():
        names = dict.fromkeys(item.entry.name for item in items)
        yield f"left {listed(names, 2)} unpaired: {reason}"
    yield from (str(parting) for parting in alignment.partings if parting.is_near_tie)
    if masked := sum(ruling.measurement.masked for ruling in judgement.rulings):
        yield f"left out {counted(masked, 'element')} at padded positions"
    if judgement.ignored:
        yield f"ignored {counted(judgement.ignored, 'tensor')}, as configured"
    for side, trace in (("reference", alignment.reference), ("candidate", alignment.candidate)):
        if declared_eps(trace):
            yield f"{side}: its GPU was set to round float32 products, which is allowed for"
        yield from (f"{side}: {note}" for note in trace.notes)
