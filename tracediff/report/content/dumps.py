"""Says between which two tensors of a dump a fault lies, and what to dump next."""

from collections.abc import Iterator

from tracediff.align.model import PairKind
from tracediff.align.side import Side
from tracediff.align.tensors.dumped import suspects, worth_dumping
from tracediff.judge.model import Judgement, Ruling
from tracediff.report.content.names import place_of
from tracediff.report.content.pieces import Line
from tracediff.text import listed
from tracediff.trace.model import Entry, Role, Trace


def is_of_a_dump(judgement: Judgement) -> bool:
    """Whether the candidate is a dump, and the reference a recording that can place its tensors."""
    reference, candidate = judgement.alignment.traces
    return bool(candidate.dumped_at and reference.calls)


def bracket(judgement: Judgement) -> Iterator[Line]:
    wrong, (reference, dump) = judgement.divergences[0].ruling, judgement.alignment.traces
    if wrong.entry.call is None:
        return
    earlier = [r for r in judgement.rulings if r.status.agrees and r.entry.id < wrong.entry.id]
    side = Side(reference)
    unseen = suspects(side, [ruling.entry for ruling in earlier], wrong.entry)
    wanted = worth_dumping(side, unseen)
    before = (ruling for ruling in earlier if not wanted or ruling.entry.id < wanted[0].id)
    right = max(before, key=lambda ruling: ruling.entry.id, default=None)
    start = f"{_dumped(right, dump)}, which agrees," if right else "the start"
    yield Line("between", f"{start} and {_dumped(wrong, dump)}")
    if wrong.pair.kind is PairKind.BY_PLACE:
        taken = f"{wrong.pair.candidate.entry.name} is taken for {wrong.entry.label} by its place"
        yield Line("unsure", f"{taken}. If it is an earlier tensor, give it that one's name")
    if wanted:
        count = len(wanted)
        among = f"the middle one of {count} tensors" if count > 1 else "the only tensor"
        yield Line("next", f"dump {_described(wanted[count // 2], side)}, {among} between them")
    elif tables := listed(entry.label for entry in unseen if entry.role is Role.OUTPUT):
        yield Line("next", f"read the code between them, and check what it takes from {tables}")
    else:
        yield Line("next", "read the code between them: the reference has no tensor there")


def _described(entry: Entry, reference: Side) -> str:
    """Its name and shape, and the line that makes it, since a name such as `Func` says little."""
    maker = reference.graph.maker(entry)
    place = f" ({place_of(maker.lines[0])})" if maker and maker.lines else ""
    return f"{entry.label} {list(entry.shape)}{place} under that name"


def unmatched(judgement: Judgement) -> Iterator[Line]:
    names = [item.entry.name for item in judgement.unpaired if item.side == "candidate"]
    if names and is_of_a_dump(judgement):
        yield Line("reach", f"the reference recorded nothing like {listed(names)}")


def _dumped(ruling: Ruling, dump: Trace) -> str:
    name = ruling.pair.candidate.entry.name
    return f"{name} ({line})" if (line := dump.dumped_at.get(name)) else name
