"""Excuses differences in a mixture of experts by the choices that both sides recorded.

A router may list its choices in any order. It may also choose by biased or grouped scores that no
tensor shows, and then only their number tells near ties from a fault.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice

import numpy as np

from tracediff.align.model import Pair
from tracediff.align.side import Side
from tracediff.grouping import grouped
from tracediff.judge.excuses.experts import REORDERED, ROUTED, expert_counts, tipped_groups
from tracediff.judge.excuses.pair_values import (
    has_rows,
    is_readable,
    row_errors,
    rows_agree,
    whole_values,
)
from tracediff.judge.rounding.noise import Noise
from tracediff.judge.ruling_index import RulingIndex
from tracediff.measure.floats import LARGEST_READ
from tracediff.measure.measurement import Measurement
from tracediff.measure.sketches.estimates import Estimate
from tracediff.measure.sketches.samples import is_sketched
from tracediff.measure.view import View
from tracediff.text import counted
from tracediff.trace.dtypes import Array
from tracediff.trace.model import Call, Role

_DEEPEST = 4
_TIPS = 2
"""A token's chance to be tipped, for each choice, in units of its relative error."""
_NEAR = 8
"""How far apart two scores that swap may be, in units of their usual error."""
_UNHEARD_OF = 1e-3


@dataclass(frozen=True)
class _Routing:
    """One call of a block. Each array has a row for each token."""

    router: str
    picks: tuple[Array, Array]
    errors: Array
    """The relative error of the block's input."""
    is_real: Array
    """False for padding."""
    scores: Array | None
    """The reference's, if it simply picked the largest of them."""

    @property
    def tipped(self) -> Array:
        tipped: Array = (np.sort(self.picks[0]) != np.sort(self.picks[1])).any(axis=1)
        return tipped & self.is_real

    def is_by_rounding(self, eps: float) -> bool:
        noise = np.hypot(self.errors, eps / 2)
        if self.scores is not None:
            ours, theirs = (np.take_along_axis(self.scores, p, 1).min(axis=1) for p in self.picks)
            is_tie = ours - theirs <= _NEAR * noise * np.sqrt((self.scores**2).mean(axis=1))
            return bool(is_tie[self.tipped].all())
        chances = np.minimum(_TIPS * self.picks[0].shape[1] * noise, 1)
        expected = float(chances[self.is_real].sum())
        most = expected + 3 * math.sqrt(expected) + 1 if expected > _UNHEARD_OF else 0
        return int(self.tipped.sum()) <= most

    def accounts_for(self, pair: Pair, allowed: Noise) -> bool:
        """Whether the other tokens agree, as they are or with their choices in one order."""
        (rows, count), sides = self.picks[0].shape, whole_values(pair)
        ways = [[side.reshape(rows, -1) for side in sides]]
        if has_rows(pair, rows * count):
            orders = (picks.argsort()[..., None] for picks in self.picks)
            by_choice = (side.reshape(rows, count, -1) for side in sides)
            ways.append([*map(partial(np.take_along_axis, axis=1), by_choice, orders)])
        others = self.is_real & ~self.tipped
        return any(rows_agree(pair, ours[others], theirs[others], allowed) for ours, theirs in ways)


class Routings:
    def __init__(self, index: RulingIndex) -> None:
        self._index = index
        inputs = (pair for pair in index.measured if pair.reference.entry.role is Role.INPUT)
        self._inputs = grouped(inputs, lambda pair: pair.reference.entry.call)
        self._candidate = cache(lambda: Side(index.alignment.candidate))
        self._routing_of = cache(self._find)

    def excuse(self, pair: Pair, measured: Measurement, allowed: Noise) -> str:
        routing, is_inner = self._around(pair)
        if routing is None or not routing.is_by_rounding(self._index.precisions.of(pair)):
            return ""
        return _excuse(routing, pair, measured, allowed, is_inner)

    def weighs_choices(self, pair: Pair) -> bool:
        """Whether it has a value for each choice, where the two sides list them differently."""
        routing, is_inner = self._around(pair)
        return routing is not None and is_inner and pair.reference.size == routing.picks[0].size

    def _around(self, pair: Pair) -> tuple[_Routing | None, bool]:
        """The routing that a tensor follows, and whether the experts are yet to be joined."""
        entry = pair.reference.entry
        lineage = islice(self._index.reference.trace.lineage(entry.call), _DEEPEST)
        for depth, block in enumerate(lineage):
            if (depth or entry.role is Role.OUTPUT) and (routing := self._routing_of(block.id)):
                return routing, depth > 0
        return None, False

    def _find(self, call: int) -> _Routing | None:
        reference = self._index.reference
        given = (pair for pair in self._inputs.get(call, ()) if pair.is_measurable)
        tokens = next((pair for pair in given if not pair.reference.dtype.is_exact), None)
        if tokens is None or len(tokens.reference.shape) < 2 or not tokens.reference.size:
            return None
        if (other := tokens.candidate.entry.call) is None:
            return None
        rows = math.prod(tokens.reference.shape[:-1])
        if (ours := _picks(reference, call, rows)) is None:
            return None
        if (theirs := _picks(self._candidate(), other, rows)) is None or ours.shape != theirs.shape:
            return None
        keep = True if tokens.keep is None else tokens.keep
        is_real = np.broadcast_to(keep, tokens.reference.shape)[..., 0].reshape(rows)
        picks = np.stack([ours, theirs]) * is_real[:, None]
        for router in reference.children[call] if (picks[0] != picks[1]).any() else ():
            counts = expert_counts(router, reference.trace.calls[call], reference)
            if experts := min((count for count in counts if count > picks.max()), default=0):
                scores = _plain_scores(reference, router, experts, picks[0], is_real)
                errors = self._token_errors(tokens, rows)
                return _Routing(router.path, (picks[0], picks[1]), errors, is_real, scores)
        return None

    def _token_errors(self, tokens: Pair, rows: int) -> Array:
        if is_readable(tokens) and not tokens.is_sketched:
            return row_errors(*whole_values(tokens), rows)
        return np.full(rows, self._index.measured[tokens].typical_row)


def _excuse(
    routing: _Routing, pair: Pair, measured: Measurement, allowed: Noise, is_inner: bool
) -> str:
    tipped = routing.tipped
    within = ROUTED if tipped.any() else REORDERED
    is_by_token = has_rows(pair, tipped.size)
    if is_by_token and is_readable(pair) and not pair.is_sketched:
        if not ((is_inner or tipped.any()) and routing.accounts_for(pair, allowed)):
            return ""
        tokens = counted(int(tipped.sum()), "token")
        return within if is_inner else f"a near tie in {routing.router} rerouted {tokens}"
    if is_inner:  # Such as an expert's share. A fault here still shows where the shares are joined.
        return within
    if is_by_token and isinstance(measured, Estimate):
        return tipped_groups(measured, allowed.typical, routing.router, tipped[:, None])
    return ""


def _picks(side: Side, block: int, rows: int) -> Array | None:
    """The first tensor of a block's children that names distinct experts for each token."""
    for child in side.children.get(block, ()):
        for view in _whole_tensors(side, child, Role.INPUT, Role.OUTPUT):
            if view.dtype.kind == "integer" and math.prod(view.shape[:-1]) == rows:
                picks = view.read().reshape(rows, -1).astype(np.int64)
                if picks.min() >= 0 and np.diff(np.sort(picks)).all():
                    return picks
    return None


def _plain_scores(
    side: Side, router: Call, experts: int, picks: Array, is_real: Array
) -> Array | None:
    for view in _whole_tensors(side, router, Role.OUTPUT):
        if not view.dtype.is_exact and view.size == len(picks) * experts:
            scores = view.read().reshape(-1, experts).astype(np.float64)
            least = np.take_along_axis(scores, picks, 1).min(axis=1, keepdims=True)
            if ((scores > least).sum(axis=1) < picks.shape[1])[is_real].all():
                return scores
    return None


def _whole_tensors(side: Side, call: Call, *roles: Role) -> Iterator[View]:
    views = (View(entry) for role in roles for entry in side.tensors(call, role))
    return (v for v in views if v.shape and 0 < v.size <= LARGEST_READ and not is_sketched(v))
