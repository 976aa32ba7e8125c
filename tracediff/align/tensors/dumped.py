"""Pairs a dump that has a port's own names with a recorded reference, by values and by order.

A port also dumps values that the reference never recorded. So a tensor that is near to nothing is
taken for a wrong one only if no later tensor is right.
"""

from collections.abc import Iterator, Sequence

from tracediff.align.model import Pair
from tracediff.align.sampling import UNRELATED, Sampler
from tracediff.align.side import Side
from tracediff.grouping import grouped
from tracediff.measure.layouts import Slice
from tracediff.measure.view import View
from tracediff.trace.model import Entry, Role, Trace
from tracediff.trace.stages import FORWARD

_RIGHT = 0.05
"""So near, two tensors are the same quantity, be the difference rounding or a fault."""
_BY_VALUES, BY_PLACE = "its values", "its place in the dump"


def with_dumped(ref: Side, dump: Trace, pairs: Sequence[Pair], sampler: Sampler) -> list[Pair]:
    """The pairs that have been made by name, and those that a dump's values add."""
    is_forward = all(pair.reference.entry.stage in FORWARD for pair in pairs)
    if not (dump.dumped_at and ref.trace.calls and is_forward):
        return list(pairs)
    named = [pair if pair.is_measurable else _fitted(pair, ref, sampler) for pair in pairs]
    return [*named, *_by_values(ref, dump, named, sampler)]


def _fitted(pair: Pair, ref: Side, sampler: Sampler) -> Pair:
    """A dump may be flat, or lack the batch axis, or all but the last row."""
    views = list(_views(ref, [pair.reference.entry]))
    found = _by_nearness(pair.candidate.entry, views, sampler) if len(pair.present) == 2 else []
    return found[0][1].replace(evidence=pair.evidence) if found else pair


def _by_values(ref: Side, dump: Trace, paired: Sequence[Pair], sampler: Sampler) -> list[Pair]:
    known = {pair.candidate.entry for pair in paired}
    taken = {pair.reference.entry.checksum for pair in paired}
    offered = grouped(
        (x for x in _views(ref, distinct_values(ref)) if x.entry.checksum not in taken),
        lambda x: x.size,
    )
    turns = {name: turn for turn, name in enumerate(dump.dumped_at)}
    loose = sorted((e for e in dump if e not in known), key=lambda entry: turns[entry.name])
    rivals = {entry: _by_nearness(entry, offered.get(entry.size, ()), sampler) for entry in loose}
    right = {e: found[0][1] for e, found in rivals.items() if found and found[0][0] <= _RIGHT}
    agreeing = [
        *right.values(),
        *(p for p in paired if p.is_measurable and sampler.distance(*p.views) <= _RIGHT),
    ]
    last = max((pair.reference.entry.id for pair in agreeing), default=-1)
    wrong = []
    for entry in (entry for entry in loose if entry not in right):
        later = [(far, pair) for far, pair in rivals[entry] if pair.reference.entry.id > last]
        if later and later[0][0] < UNRELATED:
            wrong.append(later[0][1])
        elif later and agreeing and not wrong and _comes_after(entry, agreeing, turns):
            first = min((pair for _, pair in later), key=lambda pair: pair.reference.entry.id)
            wrong.append(first.replace(evidence=BY_PLACE))
    found = [*right.values(), *wrong]
    return sorted(found, key=lambda pair: pair.reference.entry.id)


def _comes_after(entry: Entry, agreeing: Sequence[Pair], turns: dict[str, int]) -> bool:
    return all(turns[pair.candidate.entry.name] < turns[entry.name] for pair in agreeing)


def distinct_values(ref: Side) -> list[Entry]:
    """Each value of the forward pass once, as the output of the outermost call that has it."""
    forward = (e for e in ref.trace if e.stage in FORWARD and e.call is not None and e.size > 1)
    whole = (e for e in forward if not (e.absent or e.cached or e.fingerprint_of))
    alike = grouped(whole, lambda entry: (entry.step, entry.checksum)).values()
    outputs = ([e for e in own if e.role is Role.OUTPUT][-1:] or own[:1] for own in alike)
    return sorted((entry for own in outputs for entry in own), key=lambda entry: entry.id)


def _views(ref: Side, entries: Sequence[Entry]) -> Iterator[View]:
    """With the last row of a model's output, which is all that a decoder need compute."""
    for entry in entries:
        yield View(entry)
        if entry in ref.model_outputs and len(entry.shape) > 1 and (rows := entry.shape[-2]) > 1:
            yield View(entry).then(Slice(-2, rows - 1, rows))


def _by_nearness(entry: Entry, views: Sequence[View], sampler: Sampler) -> list[tuple[float, Pair]]:
    """For each view, the pair in the nearest layout, or in the plainest if none is near."""
    found = []
    for view in views:
        if fits := sampler.fits(view, View(entry)):
            best = min(fits, key=lambda fit: min(fit.distance, UNRELATED))
            found.append((best.distance, Pair(view, best.candidate, _BY_VALUES)))
    return sorted(found, key=lambda item: item[0])
