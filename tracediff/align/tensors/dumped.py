"""Pairs a dump that has a port's own names with a recorded reference, by values and by order.

A port also dumps values that the reference never recorded. So a tensor that is far from all of
those is taken for a wrong one only once the judge has said which of the others agree.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tracediff.align.model import Alignment, Pair, PairKind
from tracediff.align.sampling import UNRELATED, Sampler
from tracediff.align.side import Side
from tracediff.grouping import grouped
from tracediff.measure.layouts import Slice
from tracediff.measure.view import View
from tracediff.trace.model import Entry, Role, Trace
from tracediff.trace.operations import Graph
from tracediff.trace.stages import FORWARD

_RIGHT = 0.05
"""So near, two tensors are the same quantity, be the difference rounding or a fault."""


def with_dumped(ref: Side, dump: Trace, pairs: Sequence[Pair], sampler: Sampler) -> list[Pair]:
    """The pairs that have been made by name, and those that a dump's values add."""
    if not _is_placeable(ref, dump, pairs):
        return list(pairs)
    named = [pair if pair.is_measurable else _fitted(pair, ref, sampler) for pair in pairs]
    return [*named, *_by_values(ref, dump, named, sampler)]


def _is_placeable(ref: Side, dump: Trace, pairs: Sequence[Pair]) -> bool:
    is_forward = all(pair.reference.entry.stage in FORWARD for pair in pairs)
    return bool(dump.dumped_at and ref.trace.calls and is_forward)


def _fitted(pair: Pair, ref: Side, sampler: Sampler) -> Pair:
    """The pair with a layout that makes its shapes agree, or unchanged if there is none.

    A dump may be flat, or lack the batch axis, or hold only the last row.
    """
    views = list(_views(ref, [pair.reference.entry]))
    found = _by_nearness(pair.candidate.entry, views, sampler) if len(pair.present) == 2 else []
    return found[0][1].replace(evidence=pair.evidence) if found else pair


def _by_values(ref: Side, dump: Trace, paired: Sequence[Pair], sampler: Sampler) -> list[Pair]:
    rivals = _rivals(ref, dump, distinct_values(ref), paired, sampler).values()
    right = (pair for found in rivals for distance, pair in found[:1] if distance <= _RIGHT)
    return sorted(right, key=_place)


def with_wrong_dumps(alignment: Alignment, agreeing: Sequence[Pair]) -> Alignment | None:
    """With the tensors that may be wrong ones, as nothing that agrees was computed from them.

    None if there are none.
    """
    ref, dump = Side(alignment.reference), alignment.candidate
    if not _is_placeable(ref, dump, alignment.pairs):
        return None
    values = suspects(ref, [pair.reference.entry for pair in agreeing])
    last, wrong = max(map(_place, agreeing), default=-1), list[Pair]()
    turns = _turns(dump)
    last_turn = max((turns[pair.candidate.entry.name] for pair in agreeing), default=len(turns))
    for entry, rivals in _rivals(ref, dump, values, alignment.pairs, Sampler()).items():
        later = [pair for _, pair in rivals if _place(pair) > last]
        if rivals and rivals[0][0] < UNRELATED:
            wrong.append(rivals[0][1])
        elif later and not wrong and turns[entry.name] > last_turn:
            first = min(later, key=_place)
            wrong.append(first.replace(evidence="its place in the dump", kind=PairKind.BY_PLACE))
    paired = {entry for pair in wrong for entry in pair.entries}
    unpaired = [item for item in alignment.unpaired if item.entry not in paired]
    pairs = sorted([*alignment.pairs, *wrong], key=_place)
    return replace(alignment, pairs=pairs, unpaired=unpaired) if wrong else None


def suspects(ref: Side, agreeing: Sequence[Entry], wrong: Entry | None = None) -> list[Entry]:
    """The values before `wrong`, or else the end, for which none of `agreeing` answers.

    Those after the last of them, and those on other branches: `v` says nothing of `q`.
    """
    values = [e for e in distinct_values(ref) if wrong is None or e.id <= wrong.id]
    last, cleared = max((entry.id for entry in agreeing), default=-1), set[int | None]()
    for entry in agreeing:
        cleared |= _sources(ref.graph, entry, cleared)
    ends = [wrong] if wrong else values[-1:]
    branches = {id for end in ends for id in _sources(ref.graph, end, cleared)} - cleared
    known = {entry.checksum for entry in (*agreeing, wrong) if entry}
    return [e for e in values if (e.id > last or e.made_by in branches) and e.checksum not in known]


def _sources(graph: Graph, entry: Entry, stops: set[int | None]) -> set[int | None]:
    maker = graph.maker(entry)
    return {x.id for x in graph.behind(maker, stops, sys.maxsize)} if maker else set()


def _place(pair: Pair) -> int:
    return pair.reference.entry.id


def _rivals(
    ref: Side, dump: Trace, values: Sequence[Entry], paired: Sequence[Pair], sampler: Sampler
) -> dict[Entry, list[tuple[float, Pair]]]:
    """For the dump's lone tensors, in the order of writing, the free values of their size."""
    known = {pair.candidate.entry for pair in paired}
    taken = {pair.reference.entry.checksum for pair in paired}
    free = (view for view in _views(ref, values) if view.entry.checksum not in taken)
    offered = grouped(free, lambda view: view.size)
    turns = _turns(dump)
    loose = sorted((e for e in dump if e not in known), key=lambda entry: turns[entry.name])
    return {entry: _by_nearness(entry, offered.get(entry.size, ()), sampler) for entry in loose}


def _turns(dump: Trace) -> dict[str, int]:
    """Each tensor's place in the order of writing."""
    return {name: turn for turn, name in enumerate(dump.dumped_at)}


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
            found.append((best.distance, Pair(view, best.candidate, "its values")))
    return sorted(found, key=lambda item: item[0])
