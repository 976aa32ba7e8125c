"""Pairs the weights of two models. They then anchor everything else."""

from collections.abc import Sequence
from dataclasses import dataclass

from tracediff.align.hand_rules import HandRules
from tracediff.align.model import weight_key
from tracediff.align.names import Prefixes, attribute, words
from tracediff.align.sampling import SAME_WEIGHT
from tracediff.align.side import Side, owner_of
from tracediff.align.weights.by_structure import link_by_enclosure, link_by_position, link_siblings
from tracediff.align.weights.by_use import link_by_use
from tracediff.align.weights.by_value import link_equal_weights, link_fused_parts
from tracediff.align.weights.links import Links
from tracediff.config.settings import Config
from tracediff.config.tolerances import tolerance_for
from tracediff.grouping import grouped
from tracediff.measure.view import View
from tracediff.trace.model import Entry, Role

_NEARLY_ALL = 0.9
_SAME_NAME = "same name"


def link_weights(
    links: Links,
    prefixes: Prefixes,
    rules: HandRules,
    *,
    results_agree: bool,
    config: Config,
) -> None:
    _link_by_hand(links, rules)
    namesakes = _Namesakes.find(links, prefixes)
    have_outputs = links.reference.has_outputs and links.candidate.has_outputs
    _link_same_keys(links, have_outputs=have_outputs)
    for reference, candidate in namesakes.equal:
        if reference.entry.name == candidate.entry.name or not config.keeps_key(reference.entry):
            links.add_if_free(reference, candidate, f"{_SAME_NAME} and values")
    for reference, candidate in namesakes.others:
        is_exact = tolerance_for(config.tolerances, reference.entry).exact
        if is_exact and reference.entry.name == candidate.entry.name:
            links.add_if_free(reference, candidate, _SAME_NAME)
    # A round trip must keep its keys, so there a name that has changed is not looked for.
    for side in (links.reference, links.candidate):
        for view in links.free(side):
            if config.keeps_key(view.entry):
                links.reserve(side, weight_key(view.entry))
    # Two weights that were swapped on loading are a fault, which pairing by value would hide.
    is_respelt = namesakes.share == 1 and not have_outputs
    is_alike = namesakes.share >= _NEARLY_ALL and namesakes.are_reliable and not results_agree
    if is_respelt or is_alike:
        _link_namesakes(links, namesakes.others, same_size=True)
    linked_before = len(links.all)
    link_equal_weights(links)
    link_fused_parts(links)
    trust_names = namesakes.are_reliable or len(links.all) == linked_before
    link_siblings(links)
    if trust_names:
        _link_namesakes(links, namesakes.others, same_size=True)
        link_siblings(links)
    link_by_use(links, only_regrouped=True)
    link_by_position(links)
    link_by_enclosure(links)
    link_siblings(links)
    if link_by_use(links, only_regrouped=False):
        link_siblings(links)
    if trust_names:
        _link_namesakes(links, namesakes.others, same_size=False)


def names_hold(links: Links, prefixes: Prefixes) -> bool:
    """Whether modules that have the same path are the same, going by those that own weights."""
    cand = {words(path) for _, path in links.candidate.owned}
    outcomes = []
    for link in links.all:
        ref, other = (owner_of(v.entry)[1] for v in (link.reference, link.candidate))
        translations = prefixes.translations(ref)
        if cand.intersection(translations):
            outcomes.append(words(other) in translations)
    return (all(outcomes) and bool(outcomes)) or not links.all


@dataclass(frozen=True)
class _Namesakes:
    """The free weights that have one name on both sides."""

    equal: Sequence[tuple[View, View]]
    others: Sequence[tuple[View, View]]
    """Those whose values differ, or are too plain to show anything."""
    are_reliable: bool
    share: float
    """How many of the smaller model's weights have a namesake of their size, from 0 to 1."""

    @classmethod
    def find(cls, links: Links, prefixes: Prefixes) -> "_Namesakes":
        cand = grouped(links.free(links.candidate), _name)
        ref = grouped(links.free(links.reference), _name)
        equal, others, unequal = [], [], 0
        for (_, leaf), references in ref.items():
            owner = owner_of(references[0].entry)[1]
            found = (cand.get((path, leaf)) for path in prefixes.translations(owner))
            candidates = next(filter(None, found), [])
            # Several models can use one name. They are taken in order, unless values say otherwise.
            for reference, in_order in zip(references, candidates, strict=False):
                same = [c for c in candidates if links.sampler.nearest(reference, c) <= SAME_WEIGHT]
                if same and not links.sampler.is_constant(reference):
                    equal.append((reference, in_order if in_order in same else same[0]))
                else:
                    others.append((reference, in_order))
                    unequal += not same
        fewest = min(len(links.reference.weights), len(links.candidate.weights))
        same_size = len(equal) + sum(a.size == b.size for a, b in others)
        return cls(equal, others, len(equal) >= max(unequal, 1), same_size / max(fewest, 1))


def _name(view: View) -> tuple[tuple[str, ...], str]:
    return words(owner_of(view.entry)[1]), attribute(view.entry.path)


def _link_namesakes(links: Links, pairs: Sequence[tuple[View, View]], *, same_size: bool) -> None:
    for reference, candidate in pairs:
        # Buffers are often tables that two ports work out to different lengths.
        are_buffers = Role.BUFFER in (reference.entry.role, candidate.entry.role)
        if reference.size == candidate.size or not (same_size or are_buffers):
            links.add_if_free(reference, candidate, _SAME_NAME)


def _link_same_keys(links: Links, *, have_outputs: bool) -> None:
    """Where no output vouches for a pairing by value, a key that both have pairs with itself."""
    cand = grouped(links.free(links.candidate), lambda view: view.entry.name)
    for key, references in grouped(links.free(links.reference), lambda v: v.entry.name).items():
        for views in zip(references, cand.get(key, ()), strict=False):
            if not have_outputs or any(view.entry.role is Role.NAMED for view in views):
                links.add(*views, _SAME_NAME)


def _link_by_hand(links: Links, rules: HandRules) -> None:
    def by_name(side: Side) -> dict[str, list[Entry]]:
        return grouped(side.weights.values(), lambda entry: entry.path)

    for name, references, candidates, said in rules.matches(
        by_name(links.reference), by_name(links.candidate)
    ):
        for reference, candidate in zip(references, candidates, strict=False):
            views = rules.views(said, reference, candidate)
            links.add(*views, f"rule for {name}", fixed=said.gives_layout)
