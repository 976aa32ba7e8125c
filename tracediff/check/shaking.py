"""Finds the weights whose ones or zeros may hide a term that the candidate drops.

A new model's scales are all ones, and a new adapter is all zeros, so a port that never reads them
gives the same results. Other values show whether it would.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tracediff.align.model import Alignment, Pair
from tracediff.align.sampling import Sampler
from tracediff.grouping import grouped
from tracediff.measure.view import View
from tracediff.replay.feeds import Feed, can_be_fed, plain_values
from tracediff.replay.inputs import Key, key_of
from tracediff.trace.dtypes import Array
from tracediff.trace.model import Entry
from tracediff.trace.operations import Graph
from tracediff.trace.stages import Stage

_SHAKE = 0.5


@dataclass(frozen=True)
class NeutralWeights:
    """The reference's weights of all ones or zeros, which the candidate was not seen to read."""

    unread: Sequence[Pair]
    lacking: Sequence[Entry]
    """Those for which the candidate has nothing that could be given other values."""

    @classmethod
    def of(cls, alignment: Alignment) -> "NeutralWeights":
        ref, cand = map(Graph, alignment.traces)
        sampler = Sampler()
        weights = [e for e in alignment.reference if e.stage is Stage.PARAMETERS and not e.step]
        neutral = [e for e in weights if _is_neutral(View(e), sampler)]
        has_lines = bool(alignment.reference.operation_blocks)
        used = dict.fromkeys(e for e in neutral if ref.first_use(e) is not None or not has_lines)
        pairs = [p for p in alignment.weights if p.reference.entry in used and can_be_fed(p)]
        paired = {pair.reference.entry for pair in alignment.weights if can_be_fed(pair)}
        # A module that the candidate leaves out whole is another matter, and is reported as such.
        left_out = {_owner(e) for e in set(weights) - paired - set(neutral) if e.data is not None}
        return cls(
            [pair for pair in pairs if cand.first_use(pair.candidate.entry) is None],
            [entry for entry in used if entry not in paired and _owner(entry) not in left_out],
        )

    def shaken(self) -> list[dict[Key, Feed]]:
        """For each side, the same other values for the unread weights, in its own layout."""
        random = np.random.default_rng(0)
        sides: list[list[tuple[View, Array]]] = [[], []]
        for pair in self.unread:
            noise = random.uniform(-_SHAKE, _SHAKE, pair.reference.shape)
            values = (plain_values(pair.reference.read()) + noise).astype(np.float32)
            for side, view in zip(sides, pair.views, strict=True):
                side.append((view, values))
        by_weight = (grouped(side, lambda part: key_of(part[0].entry)) for side in sides)
        return [{key: Feed.of_parts(parts) for key, parts in x.items()} for x in by_weight]


def _is_neutral(weight: View, sampler: Sampler) -> bool:
    if weight.entry.data is None or weight.dtype.is_exact or not weight.size:
        return False
    return sampler.is_constant(weight) and float(sampler.sample(weight).flat[0]) in (0, 1)


def _owner(weight: Entry) -> tuple[str, str]:
    return weight.root, weight.path.rpartition(".")[0]
