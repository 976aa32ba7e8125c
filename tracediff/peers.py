"""Compares two candidates with each other.

The config and the measured noise speak of the reference's tensors, so they are first carried over
to the candidate that takes the reference's place.
"""

import glob
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tracediff.align.aligner import align
from tracediff.align.hand_rules import HandRules
from tracediff.align.model import Alignment
from tracediff.config.pair_rules import Counterpart, PairRule
from tracediff.config.settings import Config
from tracediff.config.tolerances import ToleranceRule
from tracediff.grouping import grouped
from tracediff.judge.judging import judge
from tracediff.judge.model import Judgement
from tracediff.judge.noise.measured import Experiments, MeasuredNoise
from tracediff.judge.pairs import reviewed
from tracediff.measure.layouts import Layout
from tracediff.trace.model import Trace
from tracediff.trace.stages import Stage


def judge_peers(
    one: Alignment,
    other: Alignment,
    config: Config,
    stages: Collection[Stage],
    noise: MeasuredNoise,
) -> Judgement:
    """Judge the candidates of two alignments that have the same reference."""
    # Only what the reference has can be missed, so the one that has more of it leads.
    leader, follower = sorted((one, other), key=_share_of_reference, reverse=True)
    carried = replace(
        config,
        pairs=tuple(_bridges(config.pairs, leader, follower)),
        tolerances=tuple(_tolerances(config.tolerances, leader)),
    )
    origins = {pair.candidate.entry.id: pair.reference.entry.id for pair in leader.pairs}
    experiments = Experiments(noise.renumbered(origins))
    alignment, _ = reviewed(align(leader.candidate, follower.candidate, carried))
    missed = [u for u in alignment.unpaired if u.side == "candidate" or u.entry.id in origins]
    own = [entry for entry in alignment.reference if entry.id not in origins]
    return judge(replace(alignment, unpaired=missed), carried, stages, experiments, own)


@dataclass(frozen=True, eq=False)
class _Bridge(PairRule):
    """A rule for one name, which is no pattern whatever characters it has."""

    layouts: tuple[Layout, Layout] = ((), ())

    def counterpart(self, name: str) -> Counterpart | None:
        return Counterpart(self, self.candidate, *self.layouts) if name == self.reference else None


@dataclass(frozen=True)
class _Partner:
    """What a candidate has in place of one name of the reference."""

    name: str
    reference_layout: Layout = ()
    own_layout: Layout = ()
    gives_layout: bool = False


def _bridges(rules: Sequence[PairRule], leader: Alignment, follower: Alignment) -> list[PairRule]:
    """Pairs the two names to which the rules lead from each name of the reference."""
    if not rules:
        return []
    names = [_names(trace) for trace in (leader.reference, leader.candidate, follower.candidate)]
    ruled = [_partners(rules, names[0], own) for own in names[1:]]
    bridges: list[PairRule] = []
    for name in ruled[0] | ruled[1]:
        ref, cand = (partners.get(name, [_Partner(name)]) for partners in ruled)
        bridges += filter(None, (_bridge(a, b) for a in ref for b in cand))
    return bridges


def _bridge(ref: _Partner, cand: _Partner) -> _Bridge | None:
    if ref.reference_layout == cand.reference_layout:
        layouts = ref.own_layout, cand.own_layout
    elif ref.reference_layout and cand.reference_layout:
        return None  # They are different parts of the reference's tensor.
    else:
        layouts = (
            ref.own_layout + cand.reference_layout,
            cand.own_layout + ref.reference_layout,
        )
    return _Bridge(ref.name, cand.name, (), (), ref.gives_layout or cand.gives_layout, layouts)


def _partners(
    rules: Sequence[PairRule], reference: Mapping[str, str], candidate: Mapping[str, str]
) -> dict[str, list[_Partner]]:
    matches = grouped(HandRules(rules).matches(reference, candidate), lambda match: match[1])
    return {
        name: [
            _Partner(said.name, said.reference_layout, said.candidate_layout, said.gives_layout)
            for *_, said in found
        ]
        for name, found in matches.items()
    }


def _names(trace: Trace) -> dict[str, str]:
    """Everything that a rule can name: tensors, weights and modules."""
    tensors = (name for entry in trace for name in (entry.name, entry.path))
    modules = (call.path for call in trace.calls.values())
    return {name: name for name in (*tensors, *modules) if name}


def _tolerances(rules: Sequence[ToleranceRule], leader: Alignment) -> Iterator[ToleranceRule]:
    """A pattern that matches the reference's name for a tensor also holds for the leader's."""
    for rule in rules:
        yield rule
        entries = (pair.entries for pair in leader.pairs) if rule.pattern else ()
        renamed = (own.name for ref, own in entries if rule.covers(ref) and not rule.covers(own))
        yield from (replace(rule, pattern=glob.escape(name)) for name in dict.fromkeys(renamed))


def _share_of_reference(alignment: Alignment) -> int:
    return len({pair.reference.entry.id for pair in alignment.pairs})
