"""Judges two programs by their ends, where their runs of a model do not line up.

One may loop where the other batches, or work a frozen part out once. Their inputs then have other
shapes, and nothing inside them corresponds. That is no fault if all that they end with agrees.
"""

from collections.abc import Iterator
from dataclasses import replace

from tracediff.align.model import Alignment, Pair, PairKind
from tracediff.align.side import Side, module_key
from tracediff.align.tensors.result_names import is_printed
from tracediff.judge import tuning
from tracediff.judge.excuses.results import Lookup
from tracediff.judge.model import Excuse, Reason
from tracediff.measure.view import View
from tracediff.trace.model import Call, Descends, Entry, Outlet, Role
from tracediff.trace.stages import Stage


def by_their_ends(alignment: Alignment) -> tuple[Alignment, dict[Pair, Excuse]]:
    """The alignment with the results that answer for such runs, and the pairs to set aside."""
    misfits = set(map(module_key, _misfits(alignment)))
    if not (misfits or alignment.shortfalls or _has_lone_model(alignment)):
        return alignment, {}
    if (vouching := _Ends(alignment).vouching()) is None:
        return alignment, {}
    reference, trains = alignment.reference, bool(alignment.reference.optimizer_runs)

    def is_of_misfit(entry: Entry) -> bool:
        if entry.call is None:  # With no training, a loss only serves the gradient of an input.
            return bool(misfits) and not trains and entry.stage in (Stage.LOSS, Stage.GRADIENTS)
        return module_key(reference.root_of(entry.call)) in misfits

    aside = (pair for pair in alignment.pairs if is_of_misfit(pair.reference.entry))
    excused = {pair: Excuse.of_whole(Reason.OTHER_RUN, pair.reference.entry) for pair in aside}
    pairs = [*alignment.pairs, *vouching]
    return replace(alignment, pairs=pairs, shortfalls=(), is_judged_by_ends=True), excused


def _misfits(alignment: Alignment) -> Iterator[Call]:
    """The reference's runs whose partner is given something of another shape."""
    for pair in (pair for pair in alignment.distances if not pair.is_measurable):
        entry = pair.reference.entry
        call = next(alignment.reference.lineage(entry.call))
        if entry.role is Role.INPUT and call.parent is None and not call.is_kernel:
            yield call


def _has_lone_model(alignment: Alignment) -> bool:
    """Whether a model with weights has no run that is paired."""
    paired = {ref.root for ref, _, _ in alignment.calls if ref.parent is None}
    models = {entry.root for entry in alignment.reference if entry.role is Role.PARAMETER}
    return any(call.root in models - paired for call in alignment.reference.calls.values())


class _Ends:
    """What the reference ends with, sought among the candidate's values."""

    def __init__(self, alignment: Alignment) -> None:
        self._alignment = alignment
        self._lookup = Lookup(alignment, tuning.FLOAT32_MODEL_ERROR.typical)
        self._side = Side(alignment.reference)

    def vouching(self) -> list[Pair] | None:
        """The new pairs of results. None unless each result is found, or hangs on one that is."""
        made = {entry.checksum for entry in self._side.model_outputs}
        ends = [e for e in self._side.trace if _is_end(e) and e.checksum not in made]
        partners = {e: other for e in ends if (other := self._lookup.like(0, e))}
        telling = [entry for entry in partners if not self._lookup.is_round(entry)]
        names = {entry.slot.partition(".")[0] for entry in telling}
        before = {name for entry in telling for name in entry.computed_from}
        has_losses = self._have_like_losses()

        def is_accounted_for(entry: Entry) -> bool:
            is_log = has_losses and entry.size > 1 and is_printed(entry)
            is_on_the_way = (
                entry.outlet is Outlet.VARIABLE and entry.slot.partition(".")[0] in before
            )
            return (
                entry in partners or is_log or is_on_the_way or bool(names & {*entry.computed_from})
            )

        if not ((telling or has_losses) and all(map(is_accounted_for, ends))):
            return None
        taken = {entry for pair in self._alignment.pairs for entry in pair.entries}
        fresh = (e for e in telling if taken.isdisjoint((e, partners[e])))
        pairs = (Pair(View(e), self._lookup.fitted(e, partners[e]), _WHY) for e in fresh)
        return [pair for pair in pairs if pair.candidate.entry.role is Role.RESULT]

    def _have_like_losses(self) -> bool:
        """Whether both train, and their first losses agree."""
        pairs = (p for p in self._alignment.pairs if p.kind is not PairKind.LOSS_TOTALS)
        losses = [pair for pair in pairs if pair.reference.entry.role is Role.LOSS][:2]
        trains = all(trace.optimizer_runs for trace in self._alignment.traces)
        return trains and bool(losses) and all(self._lookup.agree(*x.entries) for x in losses)


_WHY = "results with the same values"


def _is_end(entry: Entry) -> bool:
    """Counts and words are not, which may be settings, unless an experiment has shown otherwise."""
    is_figure = entry.descends is Descends.SURELY or not View(entry).dtype.is_exact
    return entry.outlet not in (None, Outlet.LOOP) and is_figure and bool(entry.size)
