"""Pairs the calls in two trees. Calls that use the same weights are the same call."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from tracediff.align.calls.kernels import FusedMatcher
from tracediff.align.calls.scopes import Scope
from tracediff.align.calls.weightless import WeightlessMatcher
from tracediff.align.calls.windows import WHOLE, Crop, Window
from tracediff.align.hand_rules import HandRules
from tracediff.align.layouts.arrangements import Shuffle
from tracediff.align.layouts.cuts import cuts_in
from tracediff.align.model import Pair, weight_key
from tracediff.align.names import Prefixes, type_words, words
from tracediff.align.side import Side, module_key, owner_key
from tracediff.align.tensors.pairing import CallPair, TensorPairer
from tracediff.align.weights.by_structure import calls_using
from tracediff.grouping import grouped
from tracediff.measure.view import View
from tracediff.trace.model import Call, Role

Signature = frozenset[Pair]
"""The paired weights that a call uses, itself or through the calls that it makes."""


@dataclass(frozen=True)
class Anchors:
    """What is known about the two models before any call is paired."""

    reference: Side
    candidate: Side
    weights: Sequence[Pair]
    shuffles: Mapping[Pair, Shuffle]
    prefixes: Prefixes | None
    """None where names have been shown to mean nothing."""
    rules: HandRules


class _Tree:
    def __init__(self, side: Side, roots: Sequence[Call], weights: Mapping[Pair, View]) -> None:
        self.calls = side.subtree(roots)
        self.by_module = grouped(self.calls, module_key)
        self.owned: dict[Call, list[Pair]] = {}
        used: dict[int | None, set[Pair]] = {}
        for pair, view in weights.items():
            key = weight_key(view.entry)
            if user := side.user_of(key):
                for call in calls_using(view, self.by_module.get(user, [])):
                    used.setdefault(call.id, set()).add(pair)
                    if user == owner_key(key):
                        self.owned.setdefault(call, []).append(pair)
        self.signatures: dict[Call, Signature] = {}
        for call in reversed(self.calls):
            self.signatures[call] = frozenset(used.get(call.id, ()))
            used.setdefault(call.parent, set()).update(self.signatures[call])


class CallMatcher:
    def __init__(self, anchors: Anchors, pairer: TensorPairer) -> None:
        self._anchors = anchors
        self._pairer = pairer
        self._weightless = WeightlessMatcher(anchors.reference, anchors.candidate, pairer)
        self._kernels = FusedMatcher(anchors.reference, anchors.candidate, pairer)

    def match(self, scope: Scope) -> list[CallPair]:
        if scope.is_opaque or scope.reference[0].brief or scope.candidate[0].brief:
            roots = scope.reference[0], scope.candidate[0]
            return [CallPair(*roots, scope.window, "the model itself", is_opaque=True)]
        anchors = self._anchors
        ours = _Tree(anchors.reference, scope.reference, {w: w.reference for w in anchors.weights})
        theirs = _Tree(
            anchors.candidate, scope.candidate, {w: w.candidate for w in anchors.weights}
        )
        found = _Found(scope.window)
        if len(scope.reference) == len(scope.candidate) == 1:
            found.add(scope.reference, scope.candidate, "the model itself")
        self._by_hand(found, ours, theirs)
        self._by_name(found, ours, theirs)
        self._by_weights(found, ours, theirs)
        pairs = [self._with_shuffles(pair, ours) for pair in found.pairs]
        pairs += self._fused(found, ours, theirs)
        free = [[c for c in found.free(t.calls) if not t.signatures[c]] for t in (ours, theirs)]
        pairs += self._weightless.match(free[0], free[1], found.pairs, scope.window)
        taken = {call for pair in pairs for call in (pair.reference, pair.candidate)}
        free = [[call for call in tree.calls if call not in taken] for tree in (ours, theirs)]
        return pairs + self._kernels.match(free[0], free[1], pairs, scope.window)

    def _by_hand(self, found: "_Found", ours: _Tree, theirs: _Tree) -> None:
        paths = (grouped(found.free(tree.calls), lambda call: call.path) for tree in (ours, theirs))
        for name, references, candidates, _ in self._anchors.rules.matches(*paths):
            found.add(references, candidates, f"rule for {name}")

    def _by_name(self, found: "_Found", ours: _Tree, theirs: _Tree) -> None:
        if (prefixes := self._anchors.prefixes) is None:
            return
        by_words = grouped(found.free(theirs.calls), lambda call: words(call.path))
        for path, references in grouped(found.free(ours.calls), lambda call: call.path).items():
            namesakes = (by_words.get(name) for name in prefixes.translations(path))
            candidates = found.free(next(filter(None, namesakes), []))
            if path and candidates:
                a, b = ours.signatures[references[0]], theirs.signatures[candidates[0]]
                # An index among weightless layers shifts when a port leaves one of them out.
                is_telling = (
                    a or not words(path)[-1].isdigit() or _same_type(references, candidates)
                )
                if a == b and is_telling:
                    found.add(references, candidates, "same name")

    def _by_weights(self, found: "_Found", ours: _Tree, theirs: _Tree) -> None:
        others = grouped(found.free(theirs.calls), theirs.signatures.__getitem__)
        for signature, calls in grouped(
            found.free(ours.calls), ours.signatures.__getitem__
        ).items():
            if not signature or signature not in others:
                continue
            # A wrapper has the signature of what it wraps, so each side may have several modules.
            levels = product(_by_module(calls), _by_module(others[signature]))
            ranked = [(self._unlikeness(a, b, ours, theirs, found), a, b) for a, b in levels]
            for _, a, b in sorted(ranked, key=lambda item: item[0]):
                if found.free(a) and found.free(b):
                    found.add(a, b, "uses the same weights")

    def _unlikeness(
        self, a: Sequence[Call], b: Sequence[Call], ours: _Tree, theirs: _Tree, found: "_Found"
    ) -> tuple[bool, float, bool]:
        trial = next(iter(_pair_uses(a, b, found.window, "")), None)
        distances = (
            self._pairer.main_distance(trial, r) if trial else None
            for r in (Role.INPUT, Role.OUTPUT)
        )
        distance = sum(2.0 if d is None else min(d, 3.0) for d in distances)
        both_own = a[0] in ours.owned and b[0] in theirs.owned
        return not both_own, distance, not _same_type(a, b)

    def _fused(self, found: "_Found", ours: _Tree, theirs: _Tree) -> list[CallPair]:
        """Pair each part of a fused layer with the layer that the other side has for it."""
        users: dict[Pair, tuple[list[Call], list[Call]]] = {}
        for index, tree in enumerate((ours, theirs)):
            for call in found.free(tree.owned):
                for weight in tree.owned[call]:
                    users.setdefault(weight, ([], []))[index].append(call)
        pairs: dict[tuple[Call, Call], CallPair] = {}
        for weight in sorted(users, key=_size, reverse=True):
            cuts = [
                [c for c in cuts_in(v) if not c.is_layer]
                for v in (weight.reference, weight.candidate)
            ]
            references, candidates = users[weight]
            # A layer that also uses other weights does more than this one projection.
            are_plain = all(
                tree.signatures[call] == set(tree.owned[call])
                for tree, calls in ((ours, references), (theirs, candidates))
                for call in calls
            )
            if any(cuts) and are_plain:
                for pair in _pair_uses(
                    references, candidates, found.window, "part of a fused layer"
                ):
                    pair = replace(pair, reference_cuts=cuts[0], candidate_cuts=cuts[1])
                    pairs.setdefault((pair.reference, pair.candidate), pair)
        return list(pairs.values())

    def _with_shuffles(self, pair: CallPair, ours: _Tree) -> CallPair:
        known = self._anchors.shuffles
        shuffles = [
            known[weight] for weight in ours.owned.get(pair.reference, ()) if weight in known
        ]
        return replace(pair, shuffles=shuffles) if shuffles else pair


class _Found:
    def __init__(self, window: Window) -> None:
        self.window = window
        self.pairs: list[CallPair] = []
        self._taken: set[Call] = set()

    def free(self, calls: Iterable[Call]) -> list[Call]:
        return [call for call in calls if call not in self._taken]

    def add(self, ours: Sequence[Call], theirs: Sequence[Call], evidence: str) -> None:
        if pairs := _pair_uses(ours, theirs, self.window, evidence):
            self.pairs += pairs
            self._taken.update(ours, theirs)


def _pair_uses(
    ours: Sequence[Call], theirs: Sequence[Call], window: Window, evidence: str
) -> list[CallPair]:
    """Pair one module's calls with another's: in order, or each time step with one whole call."""
    if len(ours) == len(theirs):
        return [CallPair(a, b, window, evidence) for a, b in zip(ours, theirs, strict=True)]
    count = max(len(ours), len(theirs))
    if min(len(ours), len(theirs)) != 1 or not window.is_whole:
        return []
    pairs = []
    for index, (a, b) in enumerate(product(ours, theirs)):
        crop = Crop(count, index, index + 1)
        real = None
        if window.real is not None and window.real.shape[1] == count:
            real = window.real[:, index : index + 1]
        crops = (crop, WHOLE) if len(ours) == 1 else (WHOLE, crop)
        pairs.append(CallPair(a, b, Window(*crops, real), f"{evidence}, one time step at a time"))
    return pairs


def _by_module(calls: Iterable[Call]) -> list[list[Call]]:
    return list(grouped(calls, module_key).values())


def _same_type(ours: Sequence[Call], theirs: Sequence[Call]) -> bool:
    return type_words(ours[0].type) == type_words(theirs[0].type)


def _size(weight: Pair) -> int:
    return weight.reference.size
