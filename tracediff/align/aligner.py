"""Aligns two traces: weights first, then calls, their tensors, and whatever has only a name."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from tracediff.align.briefs import in_like_terms, keeps_briefs
from tracediff.align.calls.matching import Anchors, CallMatcher
from tracediff.align.calls.scopes import Scopes
from tracediff.align.functions import with_functions_settled
from tracediff.align.hand_rules import HandRules
from tracediff.align.leftovers import leftovers
from tracediff.align.model import Alignment, Pair
from tracediff.align.names import Prefixes
from tracediff.align.originals import without_originals
from tracediff.align.ranks.assembly import assembled
from tracediff.align.sampling import Sampler
from tracediff.align.side import Side, belongs_to_weight
from tracediff.align.tensors.boundaries import different_quantities
from tracediff.align.tensors.followers import copies, output_gradients, stress_results
from tracediff.align.tensors.losses import step_losses
from tracediff.align.tensors.named import NamedPairer, pair_by_hand
from tracediff.align.tensors.pairing import CallPair, TensorPairer
from tracediff.align.tensors.placing import place
from tracediff.align.tensors.results import ResultPairer
from tracediff.align.tensors.settings import differing_settings
from tracediff.align.weights.folding import absorbed, folded_weights, with_folded_norms
from tracediff.align.weights.linking import link_weights, names_hold
from tracediff.align.weights.links import Links
from tracediff.align.weights.weight_layouts import WeightLayouts
from tracediff.config.settings import Config
from tracediff.config.tolerances import name_matches
from tracediff.measure.view import View
from tracediff.trace.model import Entry, Role, Trace
from tracediff.trace.stages import Stage

_FOLLOW_AN_OUTPUT = (Role.OUTPUT_GRADIENT, Role.STRESS)
_RESULTS_AGREE = 1e-3
_LEAST_SHARE = 0.02


def align(reference: Trace, candidate: Trace, config: Config) -> Alignment:
    reference, candidate = with_functions_settled(*assembled(reference, candidate, config))
    reference, candidate = in_like_terms(reference, without_originals(reference, candidate))
    ours, theirs = Side(_restaged(reference, config)), Side(_restaged(candidate, config))
    sampler, rules = Sampler(), HandRules(config.pairs)
    prefixes = Prefixes.between(_paths(ours), _paths(theirs))

    links = Links(ours, theirs, sampler)
    results_agree = _results_agree(ours, theirs, sampler)
    link_weights(links, prefixes, rules, results_agree=results_agree, config=config)
    layouts = WeightLayouts(links)

    trusted_names = prefixes if names_hold(links, prefixes) else None
    anchors = Anchors(ours, theirs, layouts.weights, layouts.shuffles, trusted_names, rules)
    scopes = Scopes(ours, theirs, _same_models(layouts.weights), config.mask, rules, sampler)
    pairer = TensorPairer(ours, theirs, sampler)
    matcher = CallMatcher(anchors, pairer)
    steps = sorted({call.step for call in ours.children.get(None, ())})
    calls: list[CallPair] = []
    for scope in (scope for step in steps for scope in scopes.of_step(step)):
        for pair in matcher.match(scope):
            scopes.learn(pair.reference, pair.candidate)
            calls.append(pair)

    named = NamedPairer(sampler, ours.trace.entries, config)
    by_hand = list(named.settle(list(pair_by_hand(_loose(ours), _loose(theirs), rules))))
    claimed = {entry for pair in by_hand for entry in pair.entries}
    folded = folded_weights(ours, layouts.weights)
    ends = {Role.INPUT: calls, Role.OUTPUT: with_folded_norms(ours, calls, folded)}
    drafts = (d for role, own in ends.items() for pair in own for d in pairer.drafts(pair, role))
    free = [d for d in drafts if claimed.isdisjoint((d.reference.entry, d.candidate.entry))]
    placed = place(free, ours.trace, theirs.trace)
    rejected = different_quantities(ours, placed)
    pairs = by_hand + [item.pair for item in placed if item not in rejected]
    pairs += [*output_gradients(ours.trace, theirs.trace, pairs), *layouts.pairs()]
    pairs += list(stress_results(ours, theirs, pairs))

    totals = dict(step_losses(ours.trace, theirs.trace))
    summed = {entry for losses in totals.values() for entry in losses}
    claimed = {entry for pair in pairs for entry in pair.entries} | summed
    rest = [[e for e in _nameable(side) if e not in claimed] for side in (ours, theirs)]
    name_prefixes = cache(lambda: Prefixes.between(_names(ours), _names(theirs)))
    pairs += named.settle(list(named.namesakes(rest[0], rest[1], name_prefixes)))
    pairs += [*copies(ours.trace, theirs.trace, pairs), *totals]
    pairs += differing_settings(ours.trace, theirs.trace)
    results = ResultPairer((ours, theirs), pairs, sampler)
    pairs += [*results.pairs(), *filter(None, map(results.chosen_tokens, scopes.partings))]
    reasons = {entry: reason for item, reason in rejected.items() for entry in item.pair.entries}
    reasons |= absorbed(theirs, folded)
    lone = leftovers(links, pairs, calls, reasons, scopes.partings)

    return Alignment(
        reference=ours.trace,
        candidate=theirs.trace,
        pairs=pairs,
        unpaired=[item for item in lone if item.entry not in summed],
        weights=layouts.weights,
        calls=[(pair.reference, pair.candidate, pair.evidence) for pair in calls],
        partings=scopes.partings,
        shortfalls=scopes.shortfalls,
        warnings=rules.warnings() + _unused_patterns(config, reference, candidate),
        reorders_channels=bool(layouts.shuffles),
        folded={pair.reference.entry: folding.error for pair, folding in folded.items()},
        spare_runs=scopes.spare_runs,
        keeps_briefs=keeps_briefs(reference) and keeps_briefs(candidate),
    )


def _same_models(weights: Sequence[Pair]) -> set[tuple[str, str]]:
    """Any two models of one kind share a few constants, as a draft model does with its target."""
    shared: Counter[tuple[str, str]] = Counter()
    for pair in weights:
        shared[pair.reference.entry.root, pair.candidate.entry.root] += pair.reference.size
    most = {ours: size for (ours, _), size in reversed(shared.most_common())}
    return {roots for roots, size in shared.items() if size >= _LEAST_SHARE * most[roots[0]]}


def _restaged(trace: Trace, config: Config) -> Trace:
    def restaged(entry: Entry) -> Entry:
        stages = (stage for pattern, stage in config.stages.items() if name_matches(entry, pattern))
        return entry.replace(stage=next(stages, entry.stage)) if entry.role is Role.NAMED else entry

    return replace(trace, entries=list(map(restaged, trace))) if config.stages else trace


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
    """A result's name is that of a variable, and counts only beside its sources."""
    return [entry for entry in side.trace if entry.role is not Role.RESULT]


def _loose(side: Side) -> list[Entry]:
    return [e for e in side.trace if not belongs_to_weight(e) and e.role not in _FOLLOW_AN_OUTPUT]


def _results_agree(ours: Side, theirs: Side, sampler: Sampler) -> bool:
    a, b = (
        next((e for e in side.trace if e.stage is Stage.LOGITS), None) for side in (ours, theirs)
    )
    return bool(a and b and sampler.nearest(View(a), View(b)) < _RESULTS_AGREE)
