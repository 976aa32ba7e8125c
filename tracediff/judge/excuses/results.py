"""Excuses a result that is nothing but rounding, or that shares no more than its name."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tracediff.align.model import Alignment, Pair, PairKind
from tracediff.align.sampling import Sampler
from tracediff.align.side import Side
from tracediff.align.tensors.result_names import have_like_runs
from tracediff.grouping import grouped
from tracediff.judge import tuning
from tracediff.judge.context import PairContext
from tracediff.judge.model import Excuse, Reason
from tracediff.judge.noise.allowance import Allowance
from tracediff.judge.noise.precision import coarsest_eps
from tracediff.measure.view import View
from tracediff.trace.model import BYTES, Descends, Entry, Outlet, Role
from tracediff.trace.operations import Operation
from tracediff.trace.stages import Stage


def zero_result(context: PairContext, allowance: Allowance) -> Excuse | None:
    """A result that one side shows to cancel to zero, and that keeps its sources' rounding."""
    measured, sources = context.measured, [r.measurement for r in context.recipe.sources.values()]
    if context.difference or not (sources and context.pair.is_measurable):
        return None
    small, large = sorted((measured.reference_size, measured.candidate_size))
    size = max(source.size for source in sources)
    eps = max(source.eps for source in context.recipe.sources.values())
    error = max(eps * size, *(source.error_size for source in sources))
    terms = max(max(source.elements for source in sources) / (measured.elements or 1), 1)
    is_zero = small <= tuning.MOST_ZERO_RESULT_SIZE * size
    is_rounding = large <= tuning.RESULT_GAIN * error * math.sqrt(terms)
    return Excuse.of_whole(Reason.ZERO_RESULT, context.entry) if is_zero and is_rounding else None


def unproven(context: PairContext) -> Excuse | None:
    """Excuses a differing result that is not known to come from the model, such as a timestamp.

    It also excuses raw bytes once any tensor has had an error. A given tolerance turns both off.
    """
    if context.tolerance.is_explicit:
        return None
    if context.entry.slot.endswith(BYTES) and context.history.has_error:
        return Excuse.of_whole(Reason.OTHER_BYTES, context.entry)
    is_unproven = all(entry.descends is Descends.PERHAPS for entry in context.pair.entries)
    return Excuse.of_whole(Reason.UNPROVEN, context.entry) if is_unproven else None


def other_results(alignment: Alignment) -> dict[Pair, Excuse]:
    """The pairs of results in which each program shows that it means another quantity."""
    results = [pair for pair in alignment.pairs if pair.is_of_results]
    if all(pair.reference.entry.checksum == pair.candidate.entry.checksum for pair in results):
        return {}
    finder = _Finder(alignment, results)
    reasons = ((pair, finder.reason(pair)) for pair in results)
    return {pair: Excuse.of_whole(why, pair.reference.entry) for pair, why in reasons if why}


class Lookup:
    """Seeks a side's value among all that the other side returns, ends with or lets out."""

    def __init__(self, alignment: Alignment, rounding: float) -> None:
        self.sampler, self.rounding = Sampler(), rounding
        self._values = [
            grouped(filter(_may_leave, reversed(trace.entries)), lambda entry: entry.size)
            for trace in alignment.traces
        ]

    def like(self, side: int, entry: Entry) -> Entry | None:
        others = self._values[1 - side].get(entry.size, [])[: tuning.MOST_VALUES_SOUGHT]
        return next((other for other in others if self.agree(entry, other)), None)

    def agree(self, a: Entry, b: Entry) -> bool:
        """Whether two values are equal, up to rounding and a small loss of digits in printing."""
        if a.size != b.size or not a.size:
            return False
        size = float(abs(self.sampler.sample(View(a))).mean())
        printing = size and max(a.resolution, b.resolution) / size
        most = self.rounding + min(printing, tuning.LEAST_BOUNDARY_DISTANCE)
        return self.sampler.nearest(View(a), View(b)) <= most

    def reads_all(self, figure: Entry, source: Entry, side: Side) -> bool:
        """Whether no slice lies between two results. A few last values say nothing of the rest.

        Text has no operations of its own, so the tensor that was printed is asked too.
        """
        results = (entry for entry in side.trace if entry.role is Role.RESULT)
        alike = (entry for entry in results if entry is figure or self.agree(entry, figure))
        return not any(_has_slice(entry, source, side) for entry in alike)

    def fitted(self, ref: Entry, cand: Entry) -> View:
        return min(self.sampler.fits(View(ref), View(cand)), key=lambda x: x.distance).candidate

    def is_round(self, entry: Entry) -> bool:
        """Whether it could be a count, some flags or norms of 1, which many values would give."""
        sample = self.sampler.sample(View(entry))
        is_whole = (abs(sample - sample.round()) <= self.rounding).all()
        return bool(is_whole and (entry.size == 1 or sample.max() <= 1))


class _Finder:
    """Looks on the other side for a result, or for what was computed from it."""

    def __init__(self, alignment: Alignment, results: Sequence[Pair]) -> None:
        self._sides = [Side(trace) for trace in alignment.traces]
        self._named = [pair for pair in results if pair.kind is PairKind.NAMESAKES]
        self._runs_alike = have_like_runs(*self._sides)
        rounding = tuning.BOUNDARY_ROUNDING_GAIN * max(map(coarsest_eps, alignment.traces))
        self._lookup = Lookup(alignment, max(tuning.LEAST_BOUNDARY_ROUNDING, rounding))

    def reason(self, pair: Pair) -> Reason | None:
        (ref, cand), lookup = pair.entries, self._lookup
        is_named = pair.kind is PairKind.NAMESAKES
        if is_named and self._runs_alike and ref.code == cand.code:
            return None
        if pair.is_measurable and lookup.sampler.distance(*pair.views) <= lookup.rounding:
            return None
        if self._is_percentage(pair):
            return Reason.PERCENTAGE
        if not is_named or ref.outlet is cand.outlet is Outlet.FILE:
            return None
        others = (
            other.entries for other in self._named[: tuning.MOST_VALUES_SOUGHT] if other is not pair
        )
        if any(lookup.agree(ref, b) and lookup.agree(a, cand) for a, b in others):
            return None  # The two names are swapped.
        is_other = self._is_accounted_for(0, ref) and self._is_accounted_for(1, cand)
        return Reason.OTHER_MEANING if is_other else None

    def _is_percentage(self, pair: Pair) -> bool:
        """Whether one side gives a share of some choices in percent."""
        if not (pair.is_measurable and all(map(self._is_chosen, (0, 1), pair.entries))):
            return False
        share, percent = sorted(map(self._lookup.sampler.sample, pair.views), key=np.max)
        digits = max(entry.resolution for entry in pair.entries) * tuning.PERCENT
        return np.allclose(tuning.PERCENT * share, percent, self._lookup.rounding, digits)

    def _is_accounted_for(self, side: int, entry: Entry) -> bool:
        """Whether the other side has this value, or a figure that would be off if this were."""
        return any(self._lookup.like(side, x) for x in (entry, *self._figures_from(side, entry)))

    def _figures_from(self, side: int, entry: Entry) -> Iterator[Entry]:
        """The later results computed from all of this variable, whose agreement would vouch for it.

        A result of discrete choices, such as an accuracy, counts only if the variable is one too.
        """
        name, is_chosen = entry.slot.partition(".")[0], self._is_chosen(side, entry)
        for later in self._sides[side].trace if entry.outlet is Outlet.VARIABLE else ():
            is_later = name in later.computed_from and later.slot.partition(".")[0] != name
            is_later = is_later and self._lookup.reads_all(later, entry, self._sides[side])
            if is_later and later.size and (is_chosen or not self._is_chosen(side, later)):
                yield from [] if self._lookup.is_round(later) else [later]

    def _is_chosen(self, side: int, entry: Entry) -> bool:
        own = self._sides[side]
        maker = own.graph.maker(entry)
        recipe = own.graph.behind(maker, own.outputs_by_maker) if maker else []
        return any(x.operands and not x.is_float for x in recipe)


def _has_slice(figure: Entry, source: Entry, side: Side) -> bool:
    """Whether `figure` is computed through a slice that leaves out most of a tensor.

    Slices that together cover half of the tensor or more, as in a loop, do not count.
    """
    graph = side.graph
    maker, stops = graph.maker(figure), {source.made_by, *side.outputs_by_maker}
    steps = (x for x in graph.behind(maker, stops) if x.id not in stops) if maker else ()
    return any(
        2 * sum(x.size for x in graph if _is_slice(x) and whole.id in x.operands) < whole.size
        for step in filter(_is_slice, steps)
        for whole in graph.operands(step)
    )


def _is_slice(operation: Operation) -> bool:
    return operation.name in ("index", "split") and len(operation.operands) == 1


def _may_leave(entry: Entry) -> bool:
    stages = Stage.RESULTS, Stage.LOGITS, Stage.LOSS, Stage.UPDATES
    return not entry.absent and (entry.stage in stages or entry.role is Role.NAMED)
