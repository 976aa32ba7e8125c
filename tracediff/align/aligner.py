"""Aligns two traces: weights first, then calls, their tensors, and whatever has only a name."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from tracediff.align.calls.matching import Anchors, CallMatcher
from tracediff.align.calls.roots import RootMatcher
from tracediff.align.hand_rules import HandRules
from tracediff.align.leftovers import leftovers
from tracediff.align.model import Alignment, Pair
from tracediff.align.names import Prefixes
from tracediff.align.preparing import prepared
from tracediff.align.sampling import Sampler
from tracediff.align.side import Side, belongs_to_weight
from tracediff.align.tensors.dumped import with_dumped
from tracediff.align.tensors.followers import call_gradients, copies, stress_results
from tracediff.align.tensors.named import NamedPairer, pair_by_hand, step_losses
from tracediff.align.tensors.of_calls import CallPair, TensorPairer, laid_out
from tracediff.align.tensors.results import ResultPairer
from tracediff.align.weights.folding import absorbed, folded_weights, with_folded_norms
from tracediff.align.weights.linking import link_weights, names_hold
from tracediff.align.weights.links import Links
from tracediff.align.weights.weight_layouts import WeightLayouts
from tracediff.config.settings import Config
from tracediff.config.tolerances import name_matches
from tracediff.measure.view import View
from tracediff.trace.model import CALL_GRADIENTS, Entry, Role, Trace
from tracediff.trace.stages import Stage

_FOLLOW_AN_OUTPUT = (*CALL_GRADIENTS, Role.STRESS)
_RESULTS_AGREE = 1e-3
_LEAST_SHARE = 0.02


def align(reference: Trace, candidate: Trace, config: Config) -> Alignment:
    """Pair what corresponds in two traces. Whether a pair agrees is for the judge to say."""
    reference, candidate = prepared(reference, candidate, config)
    ref, cand = Side(reference), Side(candidate)
    sampler, rules = Sampler(), HandRules(config.pairs)
    prefixes = Prefixes.between(_paths(ref), _paths(cand))

    links = Links(ref, cand, sampler)
    results_agree = _results_agree(ref, cand, sampler)
    link_weights(links, prefixes, rules, results_agree=results_agree, config=config)
    layouts = WeightLayouts(links)

    trusted_names = prefixes if names_hold(links, prefixes) else None
    anchors = Anchors(ref, cand, layouts.weights, layouts.shuffles, trusted_names, rules)
    roots = RootMatcher(ref, cand, _same_models(layouts.weights), config.mask, rules, sampler)
    pairer = TensorPairer(ref, cand, sampler)
    matcher = CallMatcher(anchors, pairer)
    steps = sorted({call.step for call in ref.children.get(None, ())})
    calls: list[CallPair] = []
    for group in (group for step in steps for group in roots.of_step(step)):
        for pair in matcher.match(group):
            roots.learn(pair.reference, pair.candidate)
            calls.append(pair)

    named = NamedPairer(sampler, ref.trace.entries, config)
    by_hand = list(named.settle(list(pair_by_hand(_loose(ref), _loose(cand), rules))))
    claimed = {entry for pair in by_hand for entry in pair.entries}
    folded = folded_weights(ref, layouts.weights)
    ends = {Role.INPUT: calls, Role.OUTPUT: with_folded_norms(ref, calls, folded)}
    drafts = (d for role, own in ends.items() for pair in own for d in pairer.drafts(pair, role))
    free = [d for d in drafts if claimed.isdisjoint((d.reference.entry, d.candidate.entry))]
    distances = laid_out(free, ref.trace)
    pairs = [*by_hand, *distances]
    pairs += [*call_gradients(ref.trace, cand.trace, pairs), *layouts.pairs()]
    pairs += list(stress_results(ref, cand, pairs))

    totals = dict(step_losses(ref.trace, cand.trace))
    summed = {entry for losses in totals.values() for entry in losses}
    claimed = {entry for pair in pairs for entry in pair.entries} | summed
    rest = [[e for e in _nameable(side) if e not in claimed] for side in (ref, cand)]
    name_prefixes = cache(lambda: Prefixes.between(_names(ref), _names(cand)))
    pairs += named.settle(list(named.namesakes(rest[0], rest[1], name_prefixes)))
    pairs = with_dumped(ref, cand.trace, pairs, sampler)
    pairs += [*copies(ref.trace, cand.trace, pairs), *totals]
    results = ResultPairer((ref, cand), pairs, sampler)
    pairs += results.pairs(has_parted=bool(roots.token_mismatches))
    lone = leftovers(links, pairs, calls, absorbed(cand, folded), roots.token_mismatches)

    return Alignment(
        reference=ref.trace,
        candidate=cand.trace,
        pairs=pairs,
        unpaired=[item for item in lone if item.entry not in summed],
        weights=layouts.weights,
        calls=[(pair.reference, pair.candidate, pair.evidence) for pair in calls],
        token_mismatches=[
            replace(x, choices=results.chosen_tokens(x)) for x in roots.token_mismatches
        ],
        shortfalls=roots.shortfalls,
        warnings=rules.warnings() + _unused_patterns(config, reference, candidate),
        reorders_channels=bool(layouts.shuffles),
        folded={pair.reference.entry: folding.error for pair, folding in folded.items()},
        spare_runs=roots.spare_runs,
        summed_losses=summed,
        distances=distances,
    )


def _same_models(weights: Sequence[Pair]) -> set[tuple[str, str]]:
    """The (reference root, candidate root) pairs that are the same model, by their paired weights.

    A tiny overlap is ignored, since a draft model and its target also share a few constants.
    """
    shared: Counter[tuple[str, str]] = Counter()
    for pair in weights:
        shared[pair.reference.entry.root, pair.candidate.entry.root] += pair.reference.size
    most = {ref: size for (ref, _), size in reversed(shared.most_common())}
    return {roots for roots, size in shared.items() if size >= _LEAST_SHARE * most[roots[0]]}


def _unused_patterns(config: Config, *traces: Trace) -> list[str]:
    patterns = dict.fromkeys(config.stages, "[stages]")
    patterns |= dict.fromkeys((rule.pattern for rule in config.placements), "[placement]")
    if config.mask.tensor:
        patterns[config.mask.tensor] = "[mask]"
    return [
        f"the pattern {pattern!r} in {table} matches no tensor"
        for pattern, table in patterns.items()
        if not any(name_matches(entry, pattern) for trace in traces for entry in trace)
    ]


def _paths(side: Side) -> list[str]:
    return [path for _, path in (*side.calls_of, *side.owned)]


def _names(side: Side) -> list[str]:
    return [entry.name for entry in side.trace if entry.role is Role.NAMED]


def _nameable(side: Side) -> list[Entry]:
    """The entries that may be paired by name alone: all but a script's results.

    A result's name is only that of a variable, so `ResultPairer` handles those.
    """
    return [entry for entry in side.trace if entry.role is not Role.RESULT]


def _loose(side: Side) -> list[Entry]:
    return [e for e in side.trace if not belongs_to_weight(e) and e.role not in _FOLLOW_AN_OUTPUT]


def _results_agree(ref: Side, cand: Side, sampler: Sampler) -> bool:
    a, b = (next((e for e in side.trace if e.stage is Stage.LOGITS), None) for side in (ref, cand))
    return bool(a and b and sampler.nearest(View(a), View(b)) < _RESULTS_AGREE)
