"""Pairs a dump that has a port's own names with a recorded reference, by values and by order.

A port also dumps values that the reference never recorded. So a tensor that is far from all of
those is taken for a wrong one only once the judge has said which of the others agree.
"""

import re
import sys
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tracediff.align.model import Alignment, Pair, PairKind
from tracediff.align.sampling import UNRELATED, Fit, Sampler
from tracediff.align.side import Side
from tracediff.grouping import grouped
from tracediff.measure.layouts import Slice
from tracediff.measure.view import View
from tracediff.trace.model import Entry, Role, Trace
from tracediff.trace.operation_names import COPIES
from tracediff.trace.operations import Graph
from tracediff.trace.stages import FORWARD, Stage

_RIGHT = 0.05
"""So near, two tensors are the same quantity, be the difference rounding or a fault."""
_AS_NEAR = 2
"""A value within this many times the least distance may be the right one too."""
_SAME_VALUE, _LEAST_SHARED = 1e-3, 0.03
"""If this share of the elements is this close, it is no chance. Many faults spare one token."""
_LAYER = re.compile(r"^.*?\b\d+\b")
_RELAYOUTS = COPIES | {"reshape", "transpose"}


class _Rival(NamedTuple):
    """A value of the reference that a dumped tensor could be."""

    pair: Pair
    distance: float
    shares_values: bool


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
    return found[0].pair.replace(evidence=pair.evidence) if found else pair


def _by_values(ref: Side, dump: Trace, paired: Sequence[Pair], sampler: Sampler) -> list[Pair]:
    rivals = _rivals(ref, dump, distinct_values(ref), paired, sampler).values()
    right = (x.pair for found in rivals for x in found[:1] if x.distance <= _RIGHT)
    return sorted(right, key=_place)


def with_wrong_dumps(alignment: Alignment, agreeing: Sequence[Pair]) -> Alignment | None:
    """With the tensors that may be wrong ones, as nothing that agrees was computed from them.

    None if there are none.
    """
    ref, dump = Side(alignment.reference), alignment.candidate
    if not _is_placeable(ref, dump, alignment.pairs):
        return None
    values = suspects(ref, [pair.reference.entry for pair in agreeing])
    last, turns = max(map(_place, agreeing), default=-1), _turns(dump)
    last_turn = max((turns[pair.candidate.entry.name] for pair in agreeing), default=len(turns))
    options: list[list[Pair]] = []
    for entry, rivals in _rivals(ref, dump, values, alignment.pairs, Sampler()).items():
        later = sorted((x.pair for x in rivals if _place(x.pair) > last), key=_place)
        if alike := _alike(rivals):
            options.append(_in_one_layer(alike))
        elif later and not options and turns[entry.name] > last_turn:
            options.append(list(map(_by_place, _in_one_layer(later))))
    wrong = _latest_in_order(options)
    paired = {entry for pair in wrong for entry in pair.entries}
    unpaired = [item for item in alignment.unpaired if item.entry not in paired]
    pairs = sorted([*alignment.pairs, *wrong], key=_place)
    return replace(alignment, pairs=pairs, unpaired=unpaired) if wrong else None


def _alike(rivals: Sequence[_Rival]) -> list[Pair]:
    """The pairs that a wrong tensor's values speak for, the nearest first."""
    likely = [x for x in rivals if x.shares_values] or [x for x in rivals if x.distance < UNRELATED]
    return [x.pair for x in likely if x.distance <= _AS_NEAR * likely[0].distance]


def _in_one_layer(pairs: Sequence[Pair]) -> list[Pair]:
    """Those in the same numbered module as the first, or else in none."""

    def layer(pair: Pair) -> list[str]:
        return _LAYER.findall(pair.reference.entry.path)

    return [pair for pair in pairs if layer(pair) == layer(pairs[0])]


def _latest_in_order(options: Sequence[Sequence[Pair]]) -> list[Pair]:
    """For each tensor the last value that it could be, before those of the tensors written later.

    The fault then lies before that value, whichever the tensor really is.
    """
    chosen: list[Pair] = []
    for pairs in reversed(options):
        earlier = [pair for pair in pairs if not chosen or _place(pair) < _place(chosen[-1])]
        latest = max(earlier or pairs, key=_place)
        chosen.append(latest if len(earlier or pairs) == 1 else _by_place(latest))
    return chosen


def _by_place(pair: Pair) -> Pair:
    return pair.replace(evidence="its place in the dump", kind=PairKind.BY_PLACE)


def suspects(ref: Side, agreeing: Sequence[Entry], wrong: Entry | None = None) -> list[Entry]:
    """The values that lead to `wrong`, or else to the end, and that none of `agreeing` vouches for.

    Those after the last of them, and those on other branches: `v` says nothing of `q`.
    """
    values = [e for e in distinct_values(ref) if wrong is None or e.id <= wrong.id]
    last, cleared = max((entry.id for entry in agreeing), default=-1), set[int | None]()
    for entry in agreeing:
        cleared |= _sources(ref.graph, entry, cleared)
    ends = [wrong] if wrong else values[-1:]
    branches = {id for end in ends for id in _sources(ref.graph, end, cleared)} - cleared
    known = {_content(ref.graph, entry) for entry in (*agreeing, wrong) if entry}
    goes_by_order = wrong is None or not branches
    return [
        entry
        for entry in values
        if entry.made_by in branches or (goes_by_order and entry.id > last)
        if _content(ref.graph, entry) not in known
    ]


def worth_dumping(ref: Side, unseen: Sequence[Entry]) -> list[Entry]:
    """Each in its first layout, and without tables such as RoPE's, which no weight goes into."""
    weights = {e.made_by for e in ref.weights.values() if e.role is Role.PARAMETER}
    firsts = (own[0] for own in grouped(unseen, partial(_content, ref.graph)).values())
    return [e for e in firsts if e.made_by is None or weights & _sources(ref.graph, e, weights)]


def _content(graph: Graph, entry: Entry) -> Hashable:
    """The same for a value in each of its layouts."""
    maker = graph.maker(entry)
    while maker and maker.name in _RELAYOUTS and (operands := graph.operands(maker)):
        maker = operands[0]
    return maker or entry.checksum


def _sources(graph: Graph, entry: Entry, stops: set[int | None]) -> set[int | None]:
    maker = graph.maker(entry)
    return {x.id for x in graph.behind(maker, stops, sys.maxsize)} if maker else set()


def _place(pair: Pair) -> int:
    return pair.reference.entry.id


def _rivals(
    ref: Side, dump: Trace, values: Sequence[Entry], paired: Sequence[Pair], sampler: Sampler
) -> dict[Entry, list[_Rival]]:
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
    """Each value of the forward pass once, as the output of the outermost call that ends with it.

    A lone number is too easily met by chance, unless it is the model's output.
    """
    forward = [e for e in ref.trace if e.stage in FORWARD and e.call is not None and not e.cached]
    kept = (e for e in forward if e.size > 1 or (e.size and e.stage is Stage.LOGITS))
    whole = (entry for entry in kept if not (entry.absent or entry.fingerprint_of))
    values: dict[Hashable, Entry] = {}
    latest = None
    for entry in whole:
        key = entry.step, entry.checksum
        latest = latest if key in values else key
        is_handed_back = key == latest and entry.role is Role.OUTPUT
        if key not in values or is_handed_back or entry.stage is Stage.LOGITS:
            values[key] = entry
    return sorted(values.values(), key=lambda entry: entry.id)


def _views(ref: Side, entries: Sequence[Entry]) -> Iterator[View]:
    """With the last row of a model's output, which is all that a decoder need compute."""
    for entry in entries:
        yield View(entry)
        if entry in ref.model_outputs and len(entry.shape) > 1 and (rows := entry.shape[-2]) > 1:
            yield View(entry).then(Slice(-2, rows - 1, rows))


def _by_nearness(entry: Entry, views: Sequence[View], sampler: Sampler) -> list[_Rival]:
    """For each view, the pair in the likeliest layout, or in the plainest if none is likely."""

    def rival(view: View, fit: Fit) -> _Rival:
        ref, cand = sampler.sample(view), sampler.sample(fit.candidate)
        is_equal = np.abs(cand - ref) < _SAME_VALUE * np.abs(ref) if ref.size == cand.size else 0
        shares_values = bool(np.mean(is_equal) >= _LEAST_SHARED)
        return _Rival(Pair(view, fit.candidate, "its values"), fit.distance, shares_values)

    layouts = ([rival(view, fit) for fit in sampler.fits(view, View(entry))] for view in views)
    best = (
        min(rivals, key=lambda x: (not x.shares_values, min(x.distance, UNRELATED)))
        for rivals in layouts
        if rivals
    )
    return sorted(best, key=lambda x: x.distance)
