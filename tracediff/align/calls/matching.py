"""Pairs the calls in two trees. Calls that use the same weights are the same call."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from tracediff.align.calls.roots import FusedMatcher, RootGroup
from tracediff.align.calls.weightless import WeightlessMatcher
from tracediff.align.calls.windows import WHOLE, Crop, Window
from tracediff.align.hand_rules import HandRules
from tracediff.align.layouts.arrangements import Shuffle
from tracediff.align.layouts.cuts import cuts_in
from tracediff.align.model import Pair, weight_key
from tracediff.align.names import Prefixes, type_words, words
from tracediff.align.side import Side, module_key, owner_key
from tracediff.align.tensors.of_calls import CallPair, TensorPairer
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
    """The calls under some roots of one side, with the paired weights that each uses."""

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
    """Pairs the calls under two groups of roots: by their weights, then by place and values."""

    def __init__(self, anchors: Anchors, pairer: TensorPairer) -> None:
        self._anchors = anchors
        self._pairer = pairer
        self._weightless = WeightlessMatcher(anchors.reference, anchors.candidate, pairer)
        self._kernels = FusedMatcher(anchors.reference, anchors.candidate, pairer)

    def match(self, group: RootGroup) -> list[CallPair]:
        if group.is_opaque or group.reference[0].brief or group.candidate[0].brief:
            roots = group.reference[0], group.candidate[0]
            return [CallPair(*roots, group.window, "the model itself", is_opaque=True)]
        anchors = self._anchors
        ref = _Tree(anchors.reference, group.reference, {w: w.reference for w in anchors.weights})
        cand = _Tree(anchors.candidate, group.candidate, {w: w.candidate for w in anchors.weights})
        found = _Found(group.window)
        if len(group.reference) == len(group.candidate) == 1:
            found.add(group.reference, group.candidate, "the model itself")
        self._by_hand(found, ref, cand)
        self._by_name(found, ref, cand)
        self._by_weights(found, ref, cand)
        pairs = [self._with_shuffles(pair, ref) for pair in found.pairs]
        pairs += self._fused(found, ref, cand)
        free = [[c for c in found.free(t.calls) if not t.signatures[c]] for t in (ref, cand)]
        pairs += self._weightless.match(free[0], free[1], found.pairs, group.window)
        taken = {call for pair in pairs for call in (pair.reference, pair.candidate)}
        free = [[call for call in tree.calls if call not in taken] for tree in (ref, cand)]
        return pairs + self._kernels.match(free[0], free[1], pairs, group.window)

    def _by_hand(self, found: "_Found", ref: _Tree, cand: _Tree) -> None:
        paths = (grouped(found.free(tree.calls), lambda call: call.path) for tree in (ref, cand))
        for name, references, candidates, _ in self._anchors.rules.matches(*paths):
            found.add(references, candidates, f"rule for {name}")

    def _by_name(self, found: "_Found", ref: _Tree, cand: _Tree) -> None:
        if (prefixes := self._anchors.prefixes) is None:
            return
        by_words = grouped(found.free(cand.calls), lambda call: words(call.path))
        for path, references in grouped(found.free(ref.calls), lambda call: call.path).items():
            namesakes = (by_words.get(name) for name in prefixes.translations(path))
            candidates = found.free(next(filter(None, namesakes), []))
            if path and candidates:
                a, b = ref.signatures[references[0]], cand.signatures[candidates[0]]
                # An index among weightless layers shifts when a port leaves one of them out.
                is_telling = (
                    a or not words(path)[-1].isdigit() or _same_type(references, candidates)
                )
                if a == b and is_telling:
                    found.add(references, candidates, "same name")

    def _by_weights(self, found: "_Found", ref: _Tree, cand: _Tree) -> None:
        others = grouped(found.free(cand.calls), cand.signatures.__getitem__)
        for signature, calls in grouped(found.free(ref.calls), ref.signatures.__getitem__).items():
            if not signature or signature not in others:
                continue
            # A wrapper has the signature of what it wraps, so each side may have several modules.
            levels = product(_by_module(calls), _by_module(others[signature]))
            ranked = [(self._unlikeness(a, b, ref, cand, found), a, b) for a, b in levels]
            for _, a, b in sorted(ranked, key=lambda item: item[0]):
                if found.free(a) and found.free(b):
                    found.add(a, b, "uses the same weights")

    def _unlikeness(
        self, a: Sequence[Call], b: Sequence[Call], ref: _Tree, cand: _Tree, found: "_Found"
    ) -> tuple[bool, float, bool]:
        trial = next(iter(_pair_uses(a, b, found.window, "")), None)
        distances = (
            self._pairer.main_distance(trial, r) if trial else None
            for r in (Role.INPUT, Role.OUTPUT)
        )
        distance = sum(2.0 if d is None else min(d, 3.0) for d in distances)
        both_own = a[0] in ref.owned and b[0] in cand.owned
        return not both_own, distance, not _same_type(a, b)

    def _fused(self, found: "_Found", ref: _Tree, cand: _Tree) -> list[CallPair]:
        """Pair each part of a fused layer with the layer that the other side has for it."""
        users: dict[Pair, tuple[list[Call], list[Call]]] = {}
        for index, tree in enumerate((ref, cand)):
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
                for tree, calls in ((ref, references), (cand, candidates))
                for call in calls
            )
            if any(cuts) and are_plain:
                for pair in _pair_uses(
                    references, candidates, found.window, "part of a fused layer"
                ):
                    pair = replace(pair, reference_cuts=cuts[0], candidate_cuts=cuts[1])
                    pairs.setdefault((pair.reference, pair.candidate), pair)
        return list(pairs.values())

    def _with_shuffles(self, pair: CallPair, ref: _Tree) -> CallPair:
        known = self._anchors.shuffles
        shuffles = [
            known[weight] for weight in ref.owned.get(pair.reference, ()) if weight in known
        ]
        return replace(pair, shuffles=shuffles) if shuffles else pair


class _Found:
    """The pairs of calls that one group of roots has so far."""

    def __init__(self, window: Window) -> None:
        self.window = window
        self.pairs: list[CallPair] = []
        self._taken: set[Call] = set()

    def free(self, calls: Iterable[Call]) -> list[Call]:
        return [call for call in calls if call not in self._taken]

    def add(self, ref: Sequence[Call], cand: Sequence[Call], evidence: str) -> None:
        if pairs := _pair_uses(ref, cand, self.window, evidence):
            self.pairs += pairs
            self._taken.update(ref, cand)


def _pair_uses(
    ref: Sequence[Call], cand: Sequence[Call], window: Window, evidence: str
) -> list[CallPair]:
    """Pair one module's calls with another's: in order, or each time step with one whole call."""
    if len(ref) == len(cand):
        return [CallPair(a, b, window, evidence) for a, b in zip(ref, cand, strict=True)]
    count = max(len(ref), len(cand))
    if min(len(ref), len(cand)) != 1 or not window.is_whole:
        return []
    pairs = []
    for index, (a, b) in enumerate(product(ref, cand)):
        crop = Crop(count, index, index + 1)
        real = None
        if window.real is not None and window.real.shape[1] == count:
            real = window.real[:, index : index + 1]
        crops = (crop, WHOLE) if len(ref) == 1 else (WHOLE, crop)
        pairs.append(CallPair(a, b, Window(*crops, real), f"{evidence}, one time step at a time"))
    return pairs


def _by_module(calls: Iterable[Call]) -> list[list[Call]]:
    return list(grouped(calls, module_key).values())


def _same_type(ref: Sequence[Call], cand: Sequence[Call]) -> bool:
    return type_words(ref[0].type) == type_words(cand[0].type)


def _size(weight: Pair) -> int:
    return weight.reference.size
