"""Matches weights that are not loaded yet, by the order in which the two sides first read them.

That needs no likeness of modules, so a port may fuse several layers, or inline one.
"""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate

from tracediff.align.layouts.cuts import Cut
from tracediff.align.model import weight_key
from tracediff.align.names import attribute
from tracediff.align.side import ModuleKey, Side, owner_of
from tracediff.align.weights.links import Links
from tracediff.grouping import grouped
from tracediff.measure.view import View
from tracediff.trace.model import Entry, Role

_Match = tuple[View, View]


def link_by_use(links: Links, *, only_regrouped: bool) -> bool:
    """Link each run of initial values to the reference's free weights at that place, if they fit.

    With `only_regrouped`, a run whose modules match one to one is left to be paired by those.
    Returns whether any weight was linked.
    """
    if not any(links.free(links.reference)) or not any(links.free(links.candidate)):
        return False
    before = len(links.all)
    runs, last = _free_runs(links, links.reference), _in_order_of_use(links.candidate)[-1:]
    for place, cand in _free_runs(links, links.candidate).items():
        if not _have_initial_values(links, cand):
            continue
        matches = _matches(runs.get(place, []), cand)
        is_last = [cand[-1].entry] == last
        if not (is_last or {a.entry for a, _ in matches} == {x.entry for x in runs.get(place, ())}):
            continue  # Only at its end may a port be unfinished.
        if not only_regrouped or _is_regrouped(links, matches):
            for reference, candidate in matches:
                links.add(reference, candidate, "read at the same point")
    return len(links.all) > before


def _in_order_of_use(side: Side) -> list[Entry]:
    """Without biases. They are paired with their modules, and a fused one may have spare parts."""
    weights = (entry for entry in side.weights.values() if attribute(entry.path) != "bias")
    parameters = (entry for entry in weights if entry.role is Role.PARAMETER)
    uses = {e: use for e in parameters if (use := side.graph.first_use(e)) is not None}
    return sorted(uses, key=uses.__getitem__)


def _free_runs(links: Links, side: Side) -> dict[Hashable, list[View]]:
    """The free weights, by the link of the last linked weight that was read before them."""
    is_reference = side is links.reference
    linked = {(x.reference if is_reference else x.candidate).entry: x for x in links.all}
    runs: dict[Hashable, list[View]] = {}
    anchor = None
    for entry in _in_order_of_use(side):
        if links.is_free(side, weight_key(entry)):
            runs.setdefault(anchor, []).append(View(entry))
        elif entry in linked:
            anchor = owner_of(linked[entry].candidate.entry)
    return runs


def _have_initial_values(links: Links, weights: Sequence[View]) -> bool:
    is_drawn = any(links.candidate.graph.is_drawn(weight.entry) for weight in weights)
    return is_drawn or all(map(links.sampler.is_constant, weights))


def _matches(ref: Sequence[View], cand: Sequence[View]) -> list[_Match]:
    """Empty unless all of the candidate's fit. Vectors and matrices each keep their order."""
    queues = [
        grouped(side, lambda view: view.size > max(view.shape, default=1)) for side in (ref, cand)
    ]
    found: list[_Match] = []
    for is_matrix, views in queues[1].items():
        own, others = deque(queues[0].get(is_matrix, ())), deque(views)
        while others:
            if not own or not (matches := list(_take(own, others))):
                return []
            found += matches
    return found


def _take(ref: deque[View], cand: deque[View]) -> Iterator[_Match]:
    """Pairs the larger of the two first weights with as many of the other side's as make it up."""
    is_fused_in_candidate = cand[0].size >= ref[0].size
    wholes, parts = (cand, ref) if is_fused_in_candidate else (ref, cand)
    whole, stops = wholes.popleft(), list(accumulate(part.size for part in parts))
    if whole.size not in stops:
        return
    length = max(whole.shape, default=1)
    for start, stop in zip([0, *stops], stops[: stops.index(whole.size) + 1], strict=False):
        cut = Cut(length, start * length // whole.size, stop * length // whole.size)
        is_all = stop - start == whole.size
        piece = whole if is_all else whole.then(*cut.layout(whole.shape, whole.shape.index(length)))
        yield (parts.popleft(), piece) if is_fused_in_candidate else (piece, parts.popleft())


def _is_regrouped(links: Links, matches: Sequence[_Match]) -> bool:
    """Whether a module's weights lie in several modules of the other side, or in a parent."""
    owners = {(owner_of(a.entry), owner_of(b.entry)) for a, b in matches}
    is_split = any(len({both[side] for both in owners}) < len(owners) for side in (0, 1))
    are_parents = (set(map(_is_parent, (links.reference, links.candidate), x)) for x in owners)
    return is_split or {True, False} in are_parents


def _is_parent(side: Side, module: ModuleKey) -> bool:
    return any(call.id in side.children for call in side.calls_of.get(module, ())[:1])
