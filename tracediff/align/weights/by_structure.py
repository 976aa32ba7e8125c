"""Matches the weights that values cannot: new biases and gains, tied weights, and wrong ones."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from operator import attrgetter

from tracediff.align.layouts.cuts import Cut, cut_like, cuts_in
from tracediff.align.model import SideName, weight_key
from tracediff.align.names import attribute, order_by_stems
from tracediff.align.sampling import SAME_WEIGHT
from tracediff.align.side import ModuleKey, Side, module_key, owner_key, owner_of
from tracediff.align.weights.links import Link, Links
from tracediff.grouping import grouped
from tracediff.measure.view import View
from tracediff.trace.model import Call


def link_siblings(links: Links) -> None:
    """Link the other weights of two modules that have one weight in common."""
    for link in list(links.all):
        ref = _siblings(links, links.reference, link.reference)
        cand = _siblings(links, links.candidate, link.candidate)
        _link_within_module(links, ref, cand, "in the same module as a paired weight")


def link_by_position(links: Links) -> None:
    """Link whole modules of the same size by their place in the data flow and the call order."""
    sides = links.reference, links.candidate
    ref, cand = (_unlinked_modules(links, side) for side in sides)
    ref, cand = _unstacked(ref, cand, sides[0]), _unstacked(cand, ref, sides[1])
    if not links.all:
        ref = _ported_so_far(ref, cand)
    places = [_Places(links, side) for side in sides]
    for form, (evidence, clue) in product(_FORMS, _CLUES):
        others = grouped(cand, lambda unit: (form(unit), clue(places[1], unit)))  # noqa: B023
        matched: set[_Unit] = set()
        for key, units in grouped(ref, lambda u: (form(u), clue(places[0], u))).items():  # noqa: B023
            if key[1] is not None and len(units) == len(others.get(key, ())):
                for unit, other in _in_order(units, others[key], links.reference):
                    _link_within_module(links, unit.weights, other.weights, evidence)
                    matched |= {unit, other}
        ref, cand = ([unit for unit in units if unit not in matched] for units in (ref, cand))
    ref, cand = _link_tied(links, ref, cand)
    _note_ambiguities(links, "reference", ref, cand)
    _note_ambiguities(links, "candidate", cand, ref)


def link_by_enclosure(links: Links) -> None:
    """Link weights whose values are equal, but too plain or too common, by the module around."""
    groups = []
    for side in (links.reference, links.candidate):
        within: dict[ModuleKey, set[Link]] = defaultdict(set)
        for link in links.all:
            for module in _modules_around(
                link.reference if side is links.reference else link.candidate
            ):
                within[module].add(link)
        keys = {module: frozenset(inside) for module, inside in within.items()}
        nearest = {
            v: next((keys[m] for m in _modules_around(v) if m in keys), None)
            for v in links.free(side)
        }
        groups.append(grouped(nearest, lambda view: (view.size, nearest[view])))  # noqa: B023
    for key in [key for key in groups[0] if key in groups[1] and key[1]]:
        rivals = product(groups[0][key], groups[1][key])
        equal = [(a, b) for a, b in rivals if links.sampler.nearest(a, b) <= SAME_WEIGHT]
        for a, b in equal:
            if sum(a is x or b is y for x, y in equal) == 1:
                links.add(a, b, "equal values, among the same paired weights")


def _modules_around(weight: View) -> Iterator[ModuleKey]:
    module = weight_key(weight.entry)
    while module[1]:
        yield (module := owner_key(module))


@dataclass(frozen=True, eq=False)
class _Unit:
    """A module none of whose weights is linked, or one layer of a scanned one."""

    call: Call
    weights: Sequence[View]

    @property
    def largest(self) -> View:
        return max(self.weights, key=lambda view: view.size)

    @property
    def size(self) -> int:
        return self.largest.size

    @property
    def lengths(self) -> tuple[int, ...]:
        """Those of its largest weight's axes, in any layout."""
        return tuple(sorted(n for n in self.largest.shape if n > 1))

    @property
    def checksum(self) -> str | None:
        """That of its largest weight, which modules that are tied have in common."""
        return self.largest.entry.checksum


class _Places:
    """Describes a call's place by the linked modules around it, in terms that both sides share."""

    def __init__(self, links: Links, side: Side) -> None:
        self._side = side
        self._anchors: dict[int, frozenset[Link]] = {}
        for link in links.all:
            view = link.reference if side is links.reference else link.candidate
            calls = side.calls_of.get(owner_of(view.entry), [])
            for call in calls_using(view, calls):
                self._anchors[call.id] = self._anchors.get(call.id, frozenset()) | {link}
        self._previous = self._nearest(list(side.trace.calls))
        self._following = self._nearest(list(reversed(list(side.trace.calls))))

    def producer(self, unit: _Unit) -> Hashable:
        producer = self._side.producer(unit.call)
        return producer and self._anchors.get(producer.id)

    def previous(self, unit: _Unit) -> Hashable:
        return self._previous[unit.call.id]

    def following(self, unit: _Unit) -> Hashable:
        return self._following[unit.call.id]

    def _nearest(self, calls: list[int]) -> dict[int, frozenset[Link]]:
        nearest, latest = {}, frozenset[Link]()
        for call in calls:
            nearest[call] = latest
            latest = self._anchors.get(call, latest)
        return nearest


_FORMS: Sequence[Callable[[_Unit], Hashable]] = (attrgetter("lengths"), attrgetter("size"))
_CLUES: Sequence[tuple[str, Callable[[_Places, _Unit], Hashable]]] = (
    ("takes the output of a paired module", _Places.producer),
    ("called just after a paired module", _Places.previous),
    ("called just before a paired module", _Places.following),
    ("same place in the call order", lambda places, unit: 0),
    ("same place before the last paired module", lambda p, unit: bool(p.following(unit)) or None),
)


def _ported_so_far(ref: list[_Unit], cand: Sequence[_Unit]) -> list[_Unit]:
    """The reference's first modules, if the candidate has just those. Otherwise all of them."""
    first = ref[: len(cand)]
    is_begun = Counter(unit.size for unit in first) == Counter(unit.size for unit in cand)
    return first if is_begun else ref


def _in_order(
    ref: Sequence[_Unit], cand: Sequence[_Unit], reference: Side
) -> Iterator[tuple[_Unit, _Unit]]:
    """Pairs them as they are called, but parallel branches by their names, where those tell."""
    pairs = zip(ref, cand, strict=True)
    for branches in grouped(pairs, lambda pair: reference.branch_point(pair[0].call)).values():
        own, others = zip(*branches, strict=True)
        order = order_by_stems(*([unit.call.path for unit in side] for side in (own, others)))
        yield from zip(own, [others[n] for n in order] if order else others, strict=True)


def calls_using(weight: View, calls: Sequence[Call]) -> Sequence[Call]:
    """Of a module's calls, those that use a weight: a scanned module uses one layer in each."""
    layer = next((cut for cut in cuts_in(weight) if cut.is_layer), None)
    if layer is None or len(calls) % layer.length:
        return calls
    return calls[layer.start :: layer.length]


def _siblings(links: Links, side: Side, linked: View) -> list[View]:
    cuts = cuts_in(linked)
    keys = side.owned[owner_of(linked.entry)]
    others = (key for key in keys if key != weight_key(linked.entry))
    if not cuts:
        return [View(side.weights[key]) for key in others if links.is_free(side, key)]
    parts = (next(cut_like(View(side.weights[key]), cuts), None) for key in others)
    return [part for part in parts if part and links.is_part_free(part)]


def _link_within_module(
    links: Links, ref: Sequence[View], cand: Sequence[View], evidence: str
) -> None:
    def same_name(a: View, b: View) -> bool:
        return attribute(a.entry.path) == attribute(b.entry.path)

    def same_values(a: View, b: View) -> bool:
        return links.sampler.nearest(a, b) <= SAME_WEIGHT

    def same_role(a: View, b: View) -> bool:
        return a.entry.role is b.entry.role

    for tests in ([same_name], [same_values], [same_values, same_role], [same_role]):
        free = product(filter(links.is_part_free, ref), filter(links.is_part_free, cand))
        matches = [(a, b) for a, b in free if a.size == b.size and all(t(a, b) for t in tests)]
        for a, b in matches:
            if sum(a is x or b is y for x, y in matches) == 1:
                links.add(a, b, evidence)


def _link_tied(
    links: Links, ref: list[_Unit], cand: list[_Unit]
) -> tuple[list[_Unit], list[_Unit]]:
    """Link the modules of one size, if on each side they share one weight. Returns the rest."""
    others = grouped(cand, lambda unit: unit.size)
    for size, units in grouped(ref, lambda unit: unit.size).items():
        sides = units, others.get(size, [])
        is_matrix = any(len(view.shape) > 1 for view in units[0].weights)
        if is_matrix and all(len({unit.checksum for unit in side}) == 1 for side in sides):
            _link_within_module(links, units[0].weights, sides[1][0].weights, "the one tied weight")
            ref, cand = ([unit for unit in side if unit.size != size] for side in (ref, cand))
    return ref, cand


def _unlinked_modules(links: Links, side: Side) -> list[_Unit]:
    units = []
    for module, keys in side.owned.items():
        weights = [View(side.weights[key]) for key in keys if not side.weights[key].absent]
        if weights and module in side.calls_of and all(links.is_free(side, key) for key in keys):
            units.append(_Unit(side.calls_of[module][0], weights))
    return sorted(units, key=lambda unit: unit.call.id)


def _unstacked(units: Sequence[_Unit], others: Sequence[_Unit], side: Side) -> list[_Unit]:
    """Split each module that is called once for each layer of its weights."""
    sizes = {other.size for other in others}

    def layers(unit: _Unit) -> Iterator[_Unit]:
        calls = _first_run(side, module_key(unit.call))
        count = len(calls)
        if unit.size in sizes or count == 1 or any(v.shape[:1] != (count,) for v in unit.weights):
            yield unit
            return
        for index, call in enumerate(calls):
            cut = Cut(count, index, index + 1)
            yield _Unit(call, [view.then(*cut.layout(view.shape, 0)) for view in unit.weights])

    return sorted((layer for unit in units for layer in layers(unit)), key=lambda u: u.call.id)


def _first_run(side: Side, module: ModuleKey) -> list[Call]:
    """A module's calls within the first root call that has any."""
    by_root = grouped(side.calls_of[module], lambda call: side.trace.root_of(call.id))
    return next(iter(by_root.values()))


def _note_ambiguities(
    links: Links, side: SideName, units: Sequence[_Unit], others: Sequence[_Unit]
) -> None:
    by_size = grouped(others, lambda unit: unit.size)
    for unit in units:
        if rivals := by_size.get(unit.size):
            paths = [rival.call.path for rival in rivals]
            links.rivals |= {(side, weight_key(view.entry)): paths for view in unit.weights}
