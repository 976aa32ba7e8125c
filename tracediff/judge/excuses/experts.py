"""Excuses the tokens that a near tie sent to other experts, in a mixture of experts.

The evidence is the choices that both sides recorded or, without those, the router's scores.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from tracediff.align.model import Pair
from tracediff.align.names import without_numbers
from tracediff.align.side import Side, is_stack
from tracediff.judge import margins, tuning
from tracediff.judge.context import PairContext
from tracediff.judge.excuses.rows import (
    as_rows,
    has_rows,
    is_readable,
    row_count,
    row_errors,
    rows_agree,
)
from tracediff.judge.excuses.ties import has_no_whole_side, noisy_sources, score_error
from tracediff.judge.history import History, remembered
from tracediff.judge.model import Excuse, Reason, Ruling, Unit
from tracediff.judge.noise.allowance import Allowance
from tracediff.judge.noise.results import TIPPED_ERROR
from tracediff.measure.floats import LARGEST_READ
from tracediff.measure.measurement import Estimate
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array
from tracediff.trace.model import Call, Role


@dataclass(frozen=True)
class _Routing:
    """One call of a block whose two sides chose differently. Each array has a row for a token."""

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
        """True where a token has other experts, and not just the same ones in another order."""
        tipped: Array = (np.sort(self.picks[0]) != np.sort(self.picks[1])).any(axis=1)
        return tipped & self.is_real

    def is_by_rounding(self, eps: float) -> bool:
        """Whether each tipped token is a near tie or, with no scores, their number fits that."""
        noise = np.hypot(self.errors, eps / 2)
        if self.scores is None:
            chances = margins.tip_chance(noise, 1 / self.picks[0].shape[1])
            return int(self.tipped.sum()) <= margins.most_tips(float(chances[self.is_real].sum()))
        ref, cand = (np.take_along_axis(self.scores, p, 1).min(axis=1) for p in self.picks)
        error = margins.peak_error(noise * np.sqrt((self.scores**2).mean(axis=1)))
        return bool(margins.is_near_tie(ref - cand, error)[self.tipped].all())

    def leaves_the_rest_agreeing(self, pair: Pair, allowance: Allowance) -> bool:
        """Whether the other tokens agree, as they are or with their choices in one order."""
        rows, count = self.picks[0].shape
        ways = [list(as_rows(pair, rows))]
        if has_rows(pair, rows * count):
            orders = (picks.argsort()[..., None] for picks in self.picks)
            by_choice = (side.reshape(rows, count, -1) for side in ways[0])
            ways.append([*map(partial(np.take_along_axis, axis=1), by_choice, orders)])
        others = self.is_real & ~self.tipped
        return any(rows_agree(pair, ref[others], cand[others], allowance) for ref, cand in ways)


def by_recorded_choices(context: PairContext, allowance: Allowance) -> Excuse | None:
    """The tokens whose recorded experts differ, or are listed in another order."""
    routing, is_inner = _routing_around(context)
    if context.difference or routing is None or not routing.is_by_rounding(context.eps):
        return None
    pair, tipped = context.pair, routing.tipped
    if has_rows(pair, tipped.size) and is_readable(pair):
        if not ((is_inner or tipped.any()) and routing.leaves_the_rest_agreeing(pair, allowance)):
            return None
    elif not is_inner:
        return _in_groups(context, allowance, routing.router, tipped[:, None])
    if not is_inner:
        return Excuse.of(Reason.REROUTED, Unit.ROWS, np.flatnonzero(tipped), source=routing.router)
    # An expert's share has no row for each token. A fault in it shows where the shares are joined.
    moved = (routing.picks[0] != routing.picks[1]).any(axis=1)
    reason = Reason.ROUTED if tipped.any() else Reason.REORDERED
    return Excuse.of(reason, Unit.ROWS, np.flatnonzero(moved))


def by_router_scores(context: PairContext, allowance: Allowance) -> Excuse | None:
    """The tokens whose scores, in a router that agrees, have a near tie for the last expert."""
    if context.difference:
        return None
    reference = context.history.reference
    lineage = list(reference.trace.lineage(context.entry.call))
    for router in noisy_sources(context):
        if (block := _block_routed_by(router, reference)) not in lineage:
            continue
        if has_no_whole_side(router.pair):
            return Excuse.of_whole(Reason.UNSEEN_TIE, context.entry)
        if excuse := _at_ties_of(router, context, allowance, is_inner=block is not lineage[0]):
            return excuse
    return None


def _at_ties_of(
    router: Ruling, context: PairContext, allowance: Allowance, *, is_inner: bool
) -> Excuse | None:
    pair, rows, name = context.pair, row_count(router.pair), router.entry.name
    ref, cand = as_rows(router.pair, rows)
    best_first = np.sort(ref, axis=1)[:, ::-1][:, : tuning.MOST_EXPERTS_CHOSEN + 1]
    # For each token and each k: whether the k-th expert and the next are as good as equal.
    is_tie = margins.is_near_tie(-np.diff(best_first, axis=1), score_error(router, ref, cand))
    if not is_tie.any():
        return None
    if has_rows(pair, rows) and pair.is_sampled:
        return _in_groups(context, allowance, name, is_tie)
    if not (has_rows(pair, rows) and is_readable(pair)):
        tied = np.flatnonzero(is_tie.any(axis=1))
        return Excuse.of(Reason.ROUTED, Unit.ROWS, tied) if is_inner else None
    ref, cand = as_rows(pair, rows)
    differing = row_errors(ref, cand) > allowance.limit.typical
    is_rare = 0 < differing.sum() <= max(1, tuning.MOST_TIPPED_SHARE * rows)
    if not (is_rare and is_tie[differing].all(axis=0).any()):
        return None
    if not rows_agree(pair, ref[~differing], cand[~differing], allowance):
        return None
    return Excuse.of(Reason.NEAR_TIE, Unit.ROWS, np.flatnonzero(differing), source=name)


def _in_groups(
    context: PairContext, allowance: Allowance, router: str, is_tie: Array
) -> Excuse | None:
    """Excuses a summarised tensor's differing groups of tokens, if router ties explain them.

    A summary has one error for each group, so each must have enough near ties to cause that error.
    """
    measured = context.measured
    if not (isinstance(measured, Estimate) and has_rows(context.pair, len(is_tie))):
        return None
    errors, sizes = measured.rows.errors, measured.rows.sizes
    differing = errors > allowance.limit.typical * sizes
    edges = np.array(measured.group_bounds) * len(is_tie) / measured.row_count
    groups = [range(math.floor(start), math.ceil(stop)) for start, stop in pairwise(edges)]
    shares = np.array([is_tie[group].mean(axis=0) for group in groups])
    reach = TIPPED_ERROR * np.sqrt(shares) * sizes[:, None]
    is_within = (errors[:, None] <= reach)[differing].all(axis=0).any()
    is_rare = measured.typical_row <= math.sqrt(tuning.MOST_TIPPED_SHARE)
    if not (differing.any() and is_within and is_rare):
        return None
    tokens = sorted({token for n in np.flatnonzero(differing) for token in groups[n]})
    return Excuse.of(Reason.TIED_GROUPS, Unit.ROWS, tokens, source=router)


def weighs_choices(context: PairContext) -> bool:
    """Whether a tensor has a value for each choice, where the two sides list them differently."""
    routing, is_inner = _routing_around(context)
    return routing is not None and is_inner and context.pair.reference.size == routing.picks[0].size


@remembered
def has_router(history: History, call: int) -> bool:
    """Whether a call of the reference is a mixture of experts."""
    side = history.reference
    children = side.children.get(call, ())
    return any(_expert_counts(child, side.trace.calls[call], side) for child in children)


def _routing_around(context: PairContext) -> tuple[_Routing | None, bool]:
    """The routing that a tensor follows, and whether the experts are yet to be joined."""
    history, entry = context.history, context.entry
    for depth, block in enumerate(history.reference.trace.lineage(entry.call)):
        if (depth or entry.role is Role.OUTPUT) and (routing := _routing_of(history, block.id)):
            return routing, depth > 0
    return None, False


@remembered
def _routing_of(history: History, call: int) -> _Routing | None:
    reference = history.reference
    given = (pair for pair in history.of_call(call, Role.INPUT) if pair.is_measurable)
    tokens = next((pair for pair in given if not pair.reference.dtype.is_exact), None)
    if tokens is None or len(tokens.reference.shape) < 2 or not tokens.reference.size:
        return None
    rows, other = row_count(tokens), tokens.candidate.entry.call
    if other is None or (ref := _picks(reference, call, rows)) is None:
        return None
    if (cand := _picks(history.sides[1], other, rows)) is None or ref.shape != cand.shape:
        return None
    keep = True if tokens.keep is None else tokens.keep
    is_real = np.broadcast_to(keep, tokens.reference.shape)[..., 0].reshape(rows)
    picks = np.stack([ref, cand]) * is_real[:, None]
    for router in reference.children[call] if (picks[0] != picks[1]).any() else ():
        counts = _expert_counts(router, reference.trace.calls[call], reference)
        if experts := min((count for count in counts if count > picks.max()), default=0):
            scores = _plain_scores(reference, router, experts, picks[0], is_real)
            errors = np.full(rows, history.measured[tokens].typical_row)
            if is_readable(tokens):
                errors = row_errors(*as_rows(tokens, rows))
            return _Routing(router.path, (picks[0], picks[1]), errors, is_real, scores)
    return None


def _block_routed_by(scores: Ruling, reference: Side) -> Call | None:
    """The call around the one that gave these scores, if it has a set of weights for each."""
    entry, experts = scores.entry, scores.pair.reference.shape[-1]
    calls = list(reference.trace.lineage(entry.call))
    if entry.role is not Role.OUTPUT or experts < 2 or len(calls) < 2:
        return None
    return calls[1] if experts in _expert_counts(calls[0], calls[1], reference) else None


def _expert_counts(router: Call, block: Call, side: Side) -> set[int]:
    """The sizes of the router's matrices for which its block has as many sets of weights."""
    weights = [w for (_, name), w in side.weights.items() if name.startswith(block.path)]
    own = [w for w in weights if w.path.startswith(f"{router.path}.")]
    others = [w for w in weights if w not in own and len(w.shape) > 1]
    stacked = {weight.shape[0] for weight in others if is_stack(weight.shape)}
    alike = Counter((without_numbers(weight.path), weight.shape) for weight in others)
    sizes = {size for weight in own if len(weight.shape) == 2 for size in weight.shape if size > 1}
    return sizes & (stacked | set(alike.values()))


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
    return (v for v in views if v.shape and 0 < v.size <= LARGEST_READ and not v.is_sampled)
