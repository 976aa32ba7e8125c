"""Judges two programs by their ends, where their runs of a model do not line up.

One may loop where the other batches, work a frozen part out once, or end its model a step earlier.
Their runs then differ grossly at their edges. That is no fault if all that they end with agrees.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import product

from tracediff.align.model import Alignment, Pair, PairKind
from tracediff.align.side import ModuleKey, Side, module_key
from tracediff.align.tensors.result_names import is_printed
from tracediff.judge import tuning
from tracediff.judge.excuses.results import Lookup
from tracediff.judge.model import Excuse, Reason
from tracediff.measure.engine import measure
from tracediff.measure.view import View
from tracediff.trace.model import Call, Descends, Entry, Outlet, Role
from tracediff.trace.stages import Stage

_OF_BACKWARD = (Stage.LOSS, Stage.GRADIENTS)


def by_their_ends(alignment: Alignment) -> tuple[Alignment, dict[Pair, Excuse]]:
    """The alignment with the results that answer for such runs, and the pairs to set aside."""
    if not any(entry.outlet for entry in alignment.reference):
        return alignment, {}
    gross = [p for p, gap in alignment.distances.items() if gap > tuning.LEAST_BOUNDARY_DISTANCE]
    edges = [pair for pair in gross if _call_of(pair, alignment).parent is None]
    misfits = [pair for pair in edges if not pair.is_measurable]
    losses = [p for p in alignment.pairs if p.reference.entry.role is Role.LOSS]
    lone = _lone_models(alignment)
    is_unlike = bool(lone) or not all(pair.is_measurable for pair in losses)
    if not (edges or is_unlike or alignment.shortfalls):
        return alignment, {}
    is_given_alike = not any(pair.reference.entry.role is Role.INPUT for pair in misfits)
    outputs = [p for p in edges if p.reference.entry.role is Role.OUTPUT and is_given_alike]
    if any(_call_of(pair, alignment).is_kernel for pair in edges) or any(map(_is_scaled, outputs)):
        return alignment, {}
    if any(pair.candidate.entry.fed for pair in gross):
        return alignment, {}  # The ends were computed from the reference's values.
    if (vouching := _Ends(alignment, outputs).vouching()) is None:
        return alignment, {}
    unlike = {_model_of(pair, alignment) for pair in misfits}
    troubled = lone | {_model_of(pair, alignment) for pair in edges}
    aside = [pair for pair in gross if _model_of(pair, alignment) in troubled]
    aside += [pair for pair in alignment.distances if _model_of(pair, alignment) in unlike]
    if (misfits or is_unlike) and not alignment.reference.optimizer_runs:
        # With no training, a loss only serves the gradient of an input.
        aside += [p for p in alignment.pairs if p.reference.entry.stage in _OF_BACKWARD]
    excused = {pair: Excuse.of_whole(Reason.OTHER_RUN, pair.reference.entry) for pair in aside}
    vouched = {entry for pair in vouching for entry in pair.entries}
    pairs = [*(pair for pair in alignment.pairs if vouched.isdisjoint(pair.entries)), *vouching]
    return replace(alignment, pairs=pairs, shortfalls=(), is_judged_by_ends=True), excused


def _call_of(pair: Pair, alignment: Alignment) -> Call:
    return next(alignment.reference.lineage(pair.reference.entry.call))


def _model_of(pair: Pair, alignment: Alignment) -> ModuleKey:
    return module_key(alignment.reference.root_of(pair.reference.entry.call))


def _lone_models(alignment: Alignment) -> set[ModuleKey]:
    """Those with weights that have run, and of which no output is paired."""
    outputs = (pair.reference.entry for pair in alignment.pairs)
    paired = {entry.root for entry in outputs if entry.stage is Stage.LOGITS}
    lone = {entry.root for entry in alignment.reference if entry.role is Role.PARAMETER} - paired
    runs = (call for call in alignment.reference.calls.values() if call.parent is None)
    return {module_key(run) for run in runs if run.root in lone}


def _is_scaled(output: Pair) -> bool:
    """Whether one is a multiple of the other, which a norm after it would hide."""
    if not output.is_measurable or output.is_sampled or output.reference.size < 2:
        return False
    return 1 - abs(measure(*output.views).cosine or 0) < tuning.LEAST_BOUNDARY_ROUNDING


class _Ends:
    """What the reference ends with, sought among the candidate's values."""

    def __init__(self, alignment: Alignment, differing: Sequence[Pair]) -> None:
        """`differing` are the outputs that differ, though their runs were given the same."""
        self._alignment, self._differing = alignment, differing
        self._lookup = Lookup(alignment, tuning.FLOAT32_MODEL_ERROR.typical)
        self._side = Side(alignment.reference)

    def vouching(self) -> list[Pair] | None:
        """The new pairs of results that show the two programs to end alike, or None if they do not.

        Each final result of the reference must be found in the candidate, or be tied by its
        variable to one that is.
        """
        trace = self._side.trace
        recorded = {entry.checksum for entry in trace if entry.stage is Stage.LOGITS}
        weights = {entry.checksum for entry in trace if entry.stage is Stage.UPDATES}
        ends = [entry for entry in trace if _is_end(entry) and entry.checksum not in weights]
        partners = {e: other for e in ends if (other := self._lookup.like(0, e))}
        telling = [entry for entry in partners if not self._lookup.is_round(entry)]
        names = set(map(_variable, telling)) - {""}
        names |= {
            _variable(source)
            for figure, source in product(telling, ends)
            if _variable(source) in figure.computed_from
            if self._lookup.reads_all(figure, source, self._side)
        }
        has_losses = self._have_like_losses()

        def is_accounted_for(entry: Entry) -> bool:
            is_log = has_losses and entry.size > 1 and is_printed(entry)
            is_known = entry in partners or entry.checksum in recorded
            return is_known or is_log or bool(names & {_variable(entry), *entry.computed_from})

        if not ((telling or has_losses) and all(map(is_accounted_for, ends))):
            return None
        if not self._answer_for_outputs(telling) or self._goes_further():
            return None
        # A pair that rests on the runs would be set aside with them.
        taken = {e for pair in self._alignment.pairs if not pair.basis for e in pair.entries}
        fresh = (e for e in telling if taken.isdisjoint((e, partners[e])))
        why = "results with the same values"
        pairs = (Pair(View(e), self._lookup.fitted(e, partners[e]), why) for e in fresh)
        return [pair for pair in pairs if pair.candidate.entry.role is Role.RESULT]

    def _answer_for_outputs(self, found: Collection[Entry]) -> bool:
        """Whether each output that differs has gone into one of these, and not through a choice."""
        graph, read = self._side.graph, {True: set[str](), False: set[str]()}
        outputs = self._side.outputs_by_maker
        for entry in found:
            if (maker := graph.maker(entry)) and maker.id not in outputs:
                behind = (outputs.get(operation.id) for operation in graph.behind(maker, ()))
                read[View(entry).dtype.is_exact] |= {x.root + x.name for x in behind if x}
        return all(
            x.root + x.name in read[False] | (read[True] if View(x).dtype.is_exact else set())
            for x in (pair.reference.entry for pair in self._differing)
        )

    def _goes_further(self) -> bool:
        """Whether the candidate ends with another version of such an output, as by a softmax."""
        ends = list(filter(_is_end, self._alignment.candidate))
        found = [entry for entry in ends if self._lookup.like(1, entry)]
        on_the_way = {name for entry in found for name in entry.computed_from}
        outputs = {e.checksum for e in self._alignment.candidate if e.stage is Stage.LOGITS}
        sizes = {pair.candidate.entry.size for pair in self._differing}
        return any(
            entry.size in sizes and entry not in found and entry.checksum not in outputs
            for entry in ends
            if _variable(entry) not in on_the_way and not View(entry).dtype.is_exact
        )

    def _have_like_losses(self) -> bool:
        """Whether both train, and their first losses agree."""
        pairs = (p for p in self._alignment.pairs if p.kind is not PairKind.LOSS_TOTALS)
        losses = [pair for pair in pairs if pair.reference.entry.role is Role.LOSS][:2]
        trains = all(trace.optimizer_runs for trace in self._alignment.traces)
        return trains and bool(losses) and all(self._lookup.agree(*x.entries) for x in losses)


def _variable(entry: Entry) -> str:
    return entry.slot.partition(".")[0] if entry.outlet is Outlet.VARIABLE else ""


def _is_end(entry: Entry) -> bool:
    """Whether an entry is a final result of the program, and not a loop's leftover.

    Integers and text may be mere settings, so they count only if they surely come from the model.
    """
    is_figure = entry.descends is Descends.SURELY or not View(entry).dtype.is_exact
    return entry.outlet not in (None, Outlet.LOOP) and is_figure and bool(entry.size)
