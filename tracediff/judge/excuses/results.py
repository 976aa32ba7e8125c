"""Excuses a result that is nothing but rounding, or that shares no more than its name."""

import math
from collections.abc import Iterator, Sequence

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
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Descends, Entry, Outlet, Role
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


def unproven(pair: Pair) -> Excuse | None:
    """Text or a number that may come of a clock or a setting, until an experiment has been run."""
    is_unproven = all(entry.descends is Descends.PERHAPS for entry in pair.entries)
    return Excuse.of_whole(Reason.UNPROVEN, pair.reference.entry) if is_unproven else None


def other_results(alignment: Alignment) -> dict[Pair, Excuse]:
    """The results that two programs call the same, though each shows that it means another."""
    named = [pair for pair in alignment.pairs if pair.kind is PairKind.NAMESAKES]
    if all(pair.reference.entry.checksum == pair.candidate.entry.checksum for pair in named):
        return {}
    finder = _Finder(alignment, named)
    others = (pair for pair in named if finder.is_other_quantity(pair))
    return {pair: Excuse.of_whole(Reason.OTHER_MEANING, pair.reference.entry) for pair in others}


class _Finder:
    """Looks on the other side for a value, or for what was computed from it."""

    def __init__(self, alignment: Alignment, named: Sequence[Pair]) -> None:
        self._sides = [Side(trace) for trace in alignment.traces]
        self._named, self._sampler = named, Sampler()
        self._runs_alike = have_like_runs(*self._sides)
        eps = max(map(coarsest_eps, alignment.traces))
        self._rounding = max(tuning.LEAST_BOUNDARY_ROUNDING, tuning.BOUNDARY_ROUNDING_GAIN * eps)
        self._values = [
            grouped(filter(_may_be_a_result, trace), lambda entry: entry.size)
            for trace in alignment.traces
        ]

    def is_other_quantity(self, pair: Pair) -> bool:
        ref, cand = pair.entries
        if (self._runs_alike and ref.code == cand.code) or ref.outlet is cand.outlet is Outlet.FILE:
            return False
        if pair.is_measurable and self._sampler.distance(*pair.views) <= self._rounding:
            return False
        others = (other.entries for other in self._named if other is not pair)
        if any(self._agree(ref, b) and self._agree(a, cand) for a, b in others):
            return False  # The two names are swapped.
        return self._is_accounted_for(0, ref) and self._is_accounted_for(1, cand)

    def _is_accounted_for(self, side: int, entry: Entry) -> bool:
        """Whether the other side has this value, or a figure that would be off if this were."""
        return any(
            self._agree(own, other)
            for own in (entry, *self._figures_from(side, entry))
            for other in self._values[1 - side].get(own.size, ())
        )

    def _figures_from(self, side: int, entry: Entry) -> Iterator[Entry]:
        """Choices lose most of a value, so a count answers only for what is itself chosen."""
        if entry.outlet is not Outlet.VARIABLE:
            return
        name, is_chosen = entry.slot.partition(".")[0], self._is_chosen(side, entry)
        for later in self._sides[side].trace:
            is_later = name in later.computed_from and later.slot.partition(".")[0] != name
            if is_later and (is_chosen or not self._is_chosen(side, later)):
                yield from [] if self._is_round(later) else [later]

    def _is_chosen(self, side: int, entry: Entry) -> bool:
        own = self._sides[side]
        maker = own.graph.maker(entry)
        recipe = own.graph.behind(maker, own.outputs_by_maker) if maker else []
        return any(x.operands and not x.is_float for x in recipe)

    def _is_round(self, entry: Entry) -> bool:
        """Whether it could be a count or a norm of 1, which many values would give."""
        sample = self._sampler.sample(View(entry))
        is_whole = (abs(sample - sample.round()) <= tuning.LEAST_BOUNDARY_ROUNDING).all()
        return (entry.size == 1 and dtype_named(entry.dtype).is_exact) or bool(
            is_whole and sample.max(initial=0) <= 1
        )

    def _agree(self, a: Entry, b: Entry) -> bool:
        if a.size != b.size or not a.size:
            return False
        size = float(abs(self._sampler.sample(View(a))).mean())
        printing = size and max(a.resolution, b.resolution) / size
        distance = self._sampler.nearest(View(a), View(b))
        return distance <= self._rounding + min(printing, tuning.LEAST_BOUNDARY_DISTANCE)


def _may_be_a_result(entry: Entry) -> bool:
    return not entry.absent and (
        entry.stage in (Stage.RESULTS, Stage.LOGITS, Stage.LOSS) or entry.role is Role.NAMED
    )
