"""Says between which two tensors of a dump a fault lies, and what to dump next."""

from collections.abc import Iterator

from tracediff.align.model import PairKind
from tracediff.align.side import Side
from tracediff.align.tensors.dumped import suspects
from tracediff.judge.model import Judgement, Ruling
from tracediff.report.content.pieces import Line
from tracediff.text import listed
from tracediff.trace.model import Trace


def is_of_a_dump(judgement: Judgement) -> bool:
    """Whether the candidate is a dump, and the reference a recording that can place its tensors."""
    reference, candidate = judgement.alignment.traces
    return bool(candidate.dumped_at and reference.calls)


def bracket(judgement: Judgement) -> Iterator[Line]:
    wrong, (reference, dump) = judgement.divergences[0].ruling, judgement.alignment.traces
    if wrong.entry.call is None:
        return
    earlier = [r for r in judgement.rulings if r.status.agrees and r.entry.id < wrong.entry.id]
    unseen = suspects(Side(reference), [ruling.entry for ruling in earlier], wrong.entry)
    before = (ruling for ruling in earlier if not unseen or ruling.entry.id < unseen[0].id)
    right = max(before, key=lambda ruling: ruling.entry.id, default=None)
    start = f"{_dumped(right, dump)}, which agrees," if right else "the start"
    yield Line("between", f"{start} and {_dumped(wrong, dump)}")
    if wrong.pair.kind is PairKind.BY_PLACE:
        taken = f"it is like nothing there, and is taken for {wrong.entry.label} by its place"
        yield Line("unsure", f"{taken}. If the reference has no such value, leave it out")
    if unseen:
        middle, count = unseen[len(unseen) // 2], len(unseen)
        among = f"the middle one of {count} tensors" if count > 1 else "the only tensor"
        yield Line("next", f"dump your {middle.label} {list(middle.shape)}, {among} between them")
    else:
        yield Line("next", "read the code between them: the reference has no tensor there")


def unmatched(judgement: Judgement) -> Iterator[Line]:
    names = [item.entry.name for item in judgement.unpaired if item.side == "candidate"]
    if names and is_of_a_dump(judgement):
        yield Line("reach", f"the reference recorded nothing like {listed(names)}")


def _dumped(ruling: Ruling, dump: Trace) -> str:
    name = ruling.pair.candidate.entry.name
    return f"{name} ({line})" if (line := dump.dumped_at.get(name)) else name
