"""Chooses each weight's layout, and carries it to the weight's gradient, state and updates.

Where values say nothing, as in two randomly initialised models, shapes decide.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

from tracediff.align.layouts.arrangements import Shuffle, shuffles
from tracediff.align.layouts.conventions import Conventions
from tracediff.align.model import Pair, PairKind, WeightKey, weight_key
from tracediff.align.sampling import SAME_WEIGHT, UNRELATED, Fit, Sampler
from tracediff.align.side import belongs_to_weight, owner_of
from tracediff.align.weights.links import Link, Links
from tracediff.grouping import grouped
from tracediff.measure.layouts import Flip
from tracediff.measure.values import Obstacle, obstacle
from tracediff.measure.view import View
from tracediff.trace.model import Entry, Role
from tracediff.trace.stages import Stage

_FACTORED = ("second_moment_rows", "second_moment_columns")
Order = tuple[int, ...]


class WeightLayouts:
    """Gives each linked weight its layout, and so pairs its values, gradients and state."""

    def __init__(self, links: Links) -> None:
        self.shuffles: dict[Pair, Shuffle] = {}
        self._sampler: Sampler = links.sampler
        self._sides = links.reference, links.candidate
        self._entries = [
            grouped(filter(belongs_to_weight, s.trace), weight_key) for s in self._sides
        ]
        self._conventions = Conventions()
        fits = {link: [] if link.fixed else self._fits(link) for link in links.all}
        for link, options in fits.items():
            self._conventions.observe(options, trusted=self._is_checked_by_use(link))
        self._by_shape = layouts_by_shape(links, fits)
        self.weights = [self._settle(link, options) for link, options in fits.items()]

    def pairs(self) -> Iterator[Pair]:
        """Every recorded value, gradient, state and update of every paired weight."""
        for weight in self.weights:
            ref, cand = (self._entries[i][weight_key(e)] for i, e in enumerate(weight.entries))
            others = grouped(cand, _moment)
            for moment, entries in grouped(ref, _moment).items():
                for a, b in _in_order(entries, others.get(moment, [])):
                    yield from self._like(weight, a, b)
            for a in (e for e in ref if _is_statistic(e) and _moment(e) not in others):
                for b in _unchanged(a, cand):
                    yield from self._like(weight, a, b)

    def _fits(self, link: Link) -> list[Fit]:
        if link.reference.entry.absent or link.candidate.entry.absent:
            return []
        fits = self._sampler.fits(link.reference, link.candidate)
        if len(fits) > 1 and self._sampler.is_constant(link.reference):
            # A weight that starts as zeros shows its layout only in its gradient.
            ref, cand = (
                self._gradient(i, v) for i, v in enumerate((link.reference, link.candidate))
            )
            if ref and cand:
                shown = self._sampler.fits(ref, cand)
                return [
                    replace(fit, distance=s.distance) for fit, s in zip(fits, shown, strict=True)
                ]
        return fits

    def _gradient(self, side: int, weight: View) -> View | None:
        entries = self._entries[side][weight_key(weight.entry)]
        gradients = (
            e for e in entries if e.role is Role.GRADIENT and e.shape == weight.entry.shape
        )
        return next((View(entry, weight.layout) for entry in gradients), None)

    def _is_checked_by_use(self, link: Link) -> bool:
        """Whether both sides record outputs, and call a module that holds this weight.

        Its layout may then be chosen by values, since a wrong use of it would show in an output.
        """
        return all(
            side.user_of(key) is not None and side.has_outputs
            for side, key in zip(self._sides, _keys(link), strict=True)
        )

    def _settle(self, link: Link, fits: Sequence[Fit]) -> Pair:
        if not fits:
            return Pair(link.reference, link.candidate, link.evidence)
        trusted = self._is_checked_by_use(link)
        fit = self._by_shape.get(link) or self._conventions.choose(fits, trusted=trusted)
        if trusted and fit.distance > SAME_WEIGHT and (found := self._shuffled(link, fits)):
            evidence = f"{link.evidence}, reordered within an axis"
            pair = Pair(link.reference, found[0], evidence, kind=PairKind.REORDERED_CHANNELS)
            self.shuffles[pair] = found[1]
            return pair
        flipped = self._flipped(link, fits) if trusted and fit.distance > SAME_WEIGHT else None
        return Pair(link.reference, flipped or fit.candidate, link.evidence)

    def _flipped(self, link: Link, fits: Sequence[Fit]) -> View | None:
        """The candidate's kernel with its spatial axes flipped, if that matches. Otherwise None.

        Frameworks disagree on which way a transposed convolution's kernel faces.
        """
        rank = len(link.reference.shape)
        spatial = [Flip(tuple(range(first, first + rank - 2))) for first in range(3) if rank > 2]
        views = (fit.candidate.then(flip) for fit in fits for flip in spatial)
        return next(
            (v for v in views if self._sampler.distance(link.reference, v) <= SAME_WEIGHT / 2), None
        )

    def _shuffled(self, link: Link, fits: Sequence[Fit]) -> tuple[View, Shuffle] | None:
        sampler, reference = self._sampler, link.reference
        if obstacle(reference, fits[0].candidate) is Obstacle.PART:
            return None
        ends = [sampler.sample(view)[[0, -1]] for view in (reference, link.candidate)]
        slack = sampler.slack(reference) + sampler.slack(link.candidate)
        if (abs(ends[0] - ends[1]) > SAME_WEIGHT * abs(ends[0]) + slack).any():
            return None  # No shuffle moves the first or the last element.
        for shuffle in [*dict.fromkeys(self.shuffles.values()), *shuffles(reference.shape)]:
            for fit in fits:
                for layout in shuffle.layouts(reference.shape):
                    view = fit.candidate.then(*layout)
                    if sampler.distance(reference, view) <= SAME_WEIGHT / 2:
                        return view, shuffle
        return None

    def _like(self, weight: Pair, ref: Entry, cand: Entry) -> Iterator[Pair]:
        views = weight.reference, weight.candidate
        if all(
            e.absent or e.shape == v.entry.shape for e, v in zip((ref, cand), views, strict=True)
        ):
            yield Pair(View(ref, views[0].layout), View(cand, views[1].layout), weight.evidence)
        elif all(view.size == view.entry.size for view in views):
            yield from self._reduced_state(weight, ref, cand)

    def _reduced_state(self, weight: Pair, ref: Entry, cand: Entry) -> Iterator[Pair]:
        """State that is smaller than its weight. A transposed weight swaps rows and columns."""
        rivals = [cand]
        if ref.slot in _FACTORED:
            entries = self._entries[1][weight_key(cand)]
            rivals = [e for e in entries if e.slot in _FACTORED and e.step == cand.step]
        fits = [fit for rival in rivals for fit in self._sampler.fits(View(ref), View(rival))]
        if fits:
            yield Pair(
                View(ref), min(fits, key=lambda fit: fit.distance).candidate, weight.evidence
            )
        elif ref.role is not Role.STATE:
            yield Pair(View(ref), View(cand), weight.evidence)


def _keys(link: Link) -> tuple[WeightKey, WeightKey]:
    return weight_key(link.reference.entry), weight_key(link.candidate.entry)


def _moment(entry: Entry) -> tuple[object, ...]:
    return entry.rank, entry.step, entry.stage, entry.slot


def _in_order(ref: Sequence[Entry], cand: Sequence[Entry]) -> Iterator[tuple[Entry, Entry]]:
    """Where one side has a master copy beside its working one, the last of each are the same."""
    # After an upcast, the later copy is the one that the replay put there.
    ref, cand = ([e for e in side if e.fed] or side for side in (ref, cand))
    if len(ref) == len(cand):
        yield from zip(ref, cand, strict=True)
    elif cand:
        yield ref[-1], cand[-1]


def _is_statistic(entry: Entry) -> bool:
    return entry.optional and entry.role is Role.BUFFER and entry.stage is Stage.UPDATES


def _unchanged(statistic: Entry, others: Sequence[Entry]) -> list[Entry]:
    """The other side's buffer as loaded in this step, relabelled as its value after the step.

    A buffer that changes is recorded again, so one with no such record is unchanged.
    """
    loaded = [e for e in others if (e.step, e.stage) == (statistic.step, Stage.PARAMETERS)]
    return [e.replace(stage=Stage.UPDATES) for e in loaded[-1:] if e.role is Role.BUFFER]


def layouts_by_shape(links: Links, fits: Mapping[Link, Sequence[Fit]]) -> dict[Link, Fit]:
    """Chooses layouts by shape alone, for the weights whose values match in no layout.

    Layers of one class share a layout, so those that are not square decide for the square ones.
    """
    blind = [
        link
        for link, options in fits.items()
        if options and min(f.distance for f in options) > UNRELATED
    ]
    is_transposed = {
        _attribute(link) for link in blind if [f.order for f in fits[link]] == [(1, 0)]
    }
    chosen: dict[Link, Fit] = {}
    for alike in grouped(blind, lambda link: _kind(links, link)).values():
        shared = set.intersection(*({fit.order for fit in fits[link]} for link in alike))
        if _attribute(alike[0]) in is_transposed and _is_matrix(alike[0]):
            # A matrix with split heads is transposed by moving its axes round.
            shared = set(filter(_is_rotation, shared)) or shared
        if shared:
            order = min(shared, key=lambda order: (_swaps(order), order))
            chosen |= {link: next(f for f in fits[link] if f.order == order) for link in alike}
    return chosen


def _kind(links: Links, link: Link) -> Hashable:
    types = []
    for side, view in ((links.reference, link.reference), (links.candidate, link.candidate)):
        calls = side.calls_of.get(owner_of(view.entry))
        types.append((calls[0].type if calls else None, sum(length > 1 for length in view.shape)))
    has_split_heads = len(link.reference.shape) != len(link.candidate.shape)
    return (
        _attribute(link),
        *types,
        has_split_heads and (link.reference.shape, link.candidate.shape),
    )


def _attribute(link: Link) -> tuple[str, ...]:
    return tuple(view.entry.path.rpartition(".")[2] for view in (link.reference, link.candidate))


def _is_matrix(link: Link) -> bool:
    return 2 in (len(link.reference.shape), len(link.candidate.shape))


def _is_rotation(order: Order) -> bool:
    return bool(order) and all((order[0] + n) % len(order) == axis for n, axis in enumerate(order))


def _swaps(order: Order) -> int:
    return sum(a > b for a, b in combinations(order, 2))
