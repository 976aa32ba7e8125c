"""Judges a whole alignment: measures its pairs, rules on each in turn, and draws up the ledger."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from tracediff.align.model import Alignment, Pair
from tracediff.align.side import Side
from tracediff.config.settings import Config
from tracediff.config.tolerances import Tolerance, ToleranceRule, tolerance_for
from tracediff.judge.blame import divergence_at
from tracediff.judge.context import PairContext
from tracediff.judge.dataflow import Carried, Dataflow, is_in_forward_pass
from tracediff.judge.excuses.forms import without_loss_scale
from tracediff.judge.gaps import SANITY_RULES, Evidence
from tracediff.judge.history import History
from tracediff.judge.ledger import draw_up
from tracediff.judge.model import Divergence, Excuse, Judgement, Ruling, Status
from tracediff.judge.noise.forward import carried_on
from tracediff.judge.noise.measured import Experiments
from tracediff.judge.noise.precision import is_low, is_upcast
from tracediff.judge.noise.sources import Estimated, Measured, NoiseSource
from tracediff.judge.pairs import (
    in_order_of_cause,
    measured_in_order,
    pairs_to_judge,
    reviewed,
    unmeasurable,
)
from tracediff.judge.quantized.formats import part_name
from tracediff.judge.quantized.rules import PartJudge
from tracediff.judge.rules import rule_on
from tracediff.measure.measurement import Measurement, Rows
from tracediff.measure.values import Obstacle
from tracediff.measure.view import View
from tracediff.text import selects
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Entry, Role, Trace
from tracediff.trace.stages import Stage

_ON_THE_WAY = (Stage.INPUTS, Stage.ACTIVATIONS)
_OF_THE_FORWARD_PASS = {Stage.ACTIVATIONS, Stage.LOGITS, Stage.LOSS}


@dataclass(frozen=True)
class _Selection:
    """The stages that the user asked for. Empty stands for all."""

    stages: Collection[Stage]

    def reports(self, entry: Entry) -> bool:
        return not self.stages or entry.stage in self.stages

    def measures(self, entry: Entry) -> bool:
        """Whether a value is reported, or shows the rounding on the way to one that is."""
        is_forward = not _OF_THE_FORWARD_PASS.isdisjoint(self.stages)
        return self.reports(entry) or (is_forward and entry.stage in _ON_THE_WAY)


@dataclass(frozen=True, eq=False)
class MeasuredPairs:
    """A comparison after its tensors have been read, and before any pair is judged."""

    alignment: Alignment
    reference: Side
    config: Config
    selection: _Selection
    measured: Mapping[Pair, tuple[Measurement, Tolerance]]
    """In the order of cause."""
    unmeasurable: Mapping[Pair, Obstacle]
    reported: Sequence[Pair]
    """The pairs that the user asked for."""
    unasked: Sequence[Entry]
    """The reference's values in the other pairs."""
    ignored: int
    other_quantities: Mapping[Pair, Excuse]
    loss_scale: Excuse | None


def judge(
    alignment: Alignment,
    config: Config,
    stages: Collection[Stage],
    experiments: Experiments,
    left_out: Collection[Entry] = (),
) -> Judgement:
    """Judge the given stages, or all of them. The values in `left_out` need no evidence."""
    return judge_measured(measure_pairs(alignment, config, stages), experiments, left_out)


def measure_pairs(alignment: Alignment, config: Config, stages: Collection[Stage]) -> MeasuredPairs:
    """The first half of `judge`: chooses the pairs, puts them in order, and measures them."""
    alignment, other_quantities = reviewed(alignment)
    selection, reference = _Selection(stages), Side(alignment.reference)
    tolerance_of = cache(lambda pair: tolerance_for(config.tolerances, *pair.entries))
    provisional = alignment.reference.provisional | alignment.candidate.provisional
    every = pairs_to_judge(alignment)
    wanted = [
        pair
        for pair in every
        if selection.measures(pair.reference.entry) and provisional.isdisjoint(pair.entries)
    ]
    ignored = {pair for pair in wanted if tolerance_of(pair).ignore}
    kept = in_order_of_cause((pair for pair in wanted if pair not in ignored), reference)
    asked = {pair for pair in kept if selection.reports(pair.reference.entry)}
    pairs, loss_scale = without_loss_scale(kept, alignment)
    hidden = unmeasurable(pairs)
    return MeasuredPairs(
        alignment=alignment,
        reference=reference,
        config=config,
        selection=selection,
        measured=measured_in_order({p: tolerance_of(p) for p in pairs if p not in hidden}),
        unmeasurable=hidden,
        reported=[pair for pair in pairs if selection.reports(pair.reference.entry)],
        unasked=[pair.reference.entry for pair in every if pair not in asked],
        ignored=sum(selection.reports(pair.reference.entry) for pair in ignored),
        other_quantities=other_quantities,
        loss_scale=loss_scale,
    )


def judge_measured(
    pairs: MeasuredPairs, experiments: Experiments, left_out: Collection[Entry] = ()
) -> Judgement:
    """The second half of `judge`: rules on each pair in turn, and draws up the ledger."""
    alignment, config, reports = pairs.alignment, pairs.config, pairs.selection.reports
    measurements = {pair: measured for pair, (measured, _) in pairs.measured.items()}
    history = History(alignment, pairs.reference, measurements, experiments)
    divergences = _rule_on_each(pairs, history, Measured(Estimated()))
    unmeasured = {p: why for p, why in pairs.unmeasurable.items() if reports(p.reference.entry)}
    alone = [item for item in alignment.unpaired if reports(item.entry)]
    unpaired = [item for item in alone if not tolerance_for(config.tolerances, item.entry).ignore]
    dropped = (item for item in set(alignment.unpaired) - set(unpaired) if item.side == "reference")
    evidence = Evidence(
        alignment=alignment,
        reference=pairs.reference,
        config=config,
        stages=pairs.selection.stages,
        pairs=pairs.reported,
        rulings=history.rulings,
        unmeasured=unmeasured,
        unpaired=unpaired,
        left_out=[*left_out, *pairs.unasked, *(item.entry for item in dropped)],
    )
    return Judgement(
        alignment=alignment,
        rulings=history.rulings,
        unpaired=unpaired,
        divergences=divergences,
        ledger=draw_up(evidence),
        unmeasured=unmeasured,
        other_quantities=pairs.other_quantities,
        loss_scale=pairs.loss_scale,
        precision_drops=history.precisions.drops(pairs.reported),
        ignored=pairs.ignored + len(alone) - len(unpaired),
        config_path=str(config.found_at) if config.found_at else None,
        idle_tolerances=list(_idle_tolerances(alignment, config)),
        is_noise_measured=any(ruling.noise for ruling in history.rulings),
    )


def _rule_on_each(pairs: MeasuredPairs, history: History, noise: NoiseSource) -> list[Divergence]:
    """Enters a ruling on each pair, in order. Returns where differences start, faults first."""
    dataflow = Dataflow(history, pairs.unmeasurable)
    divergences: dict[tuple[Stage, str], Divergence] = {}

    def enter(made: Ruling, continued: Ruling | None) -> None:
        history.add(made, continued)
        if made.status is Status.FAIL or made.draw or made.doubt:
            divergence = divergence_at(made, history, dataflow)
            divergences.setdefault((made.entry.stage, divergence.reference), divergence)

    parts: list[Pair] = []
    for pair, (_, tolerance) in pairs.measured.items():
        is_reported = pairs.selection.reports(pair.reference.entry)
        if part_name(pair):
            if is_reported:
                parts.append(pair)
            continue
        context = PairContext(pair, tolerance, history, dataflow)
        if parts:
            part_judge = PartJudge(context)
            for part in parts:
                enter(part_judge.rule_on(part), None)
            parts.clear()
        made = rule_on(context, noise)
        continued = _as_continued(made, history.alignment.candidate)
        # The error of a pair that is not reported counts only if it is rounding.
        if is_reported or made.status.agrees:
            own = _with_carried(made, context)
            dataflow.add(own, own if continued is made else _with_carried(continued, context))
        if is_reported:
            enter(made, continued)
    return sorted(divergences.values(), key=lambda found: found.ruling.status is not Status.FAIL)


def _with_carried(ruling: Ruling, context: PairContext) -> tuple[Ruling, Carried]:
    return ruling, carried_on(ruling, context) if is_in_forward_pass(ruling.pair) else Carried()


def _as_continued(ruling: Ruling, candidate: Trace) -> Ruling:
    """The ruling on the value that the program went on with: in a replay, the reference's."""
    pair, measured = ruling.pair, ruling.measurement
    entry, ref = pair.candidate.entry, pair.reference.entry
    if not (entry.fed and pair.is_measurable):
        return ruling
    eps = dtype_named(entry.dtype).eps
    rounding = eps if is_low(eps) and not is_upcast(candidate) else 0.0
    fed = entry.replace(checksum=None, dtype=ref.dtype, shape=ref.shape, data=ref.data)
    ideal = measured.replace(
        error_size=rounding * measured.reference_size,
        candidate_size=measured.reference_size,
        rows=Rows.of(rounding * measured.rows.sizes, measured.rows.sizes),
    )
    ruling = ruling.replace(
        pair=pair.replace(candidate=View(fed, pair.reference.layout)), measurement=ideal
    )
    if entry.role is Role.GRADIENT and ruling.excuse:
        return ruling  # It is as much noise on the reference's side.
    return ruling.replace(status=Status.PASS, excuse=None, draw=None, doubt=None)


def _idle_tolerances(alignment: Alignment, config: Config) -> Iterator[ToleranceRule]:
    """The rules that match no tensor, and so are probably misspelt."""
    entries = [*alignment.reference, *alignment.candidate]
    unread = [*alignment.reference.unread, *alignment.candidate.unread]
    for rule in config.tolerances:
        is_limit = not rule.values.keys() <= {*SANITY_RULES, "ignore"}
        if rule.pattern and any(selects(rule.pattern, file.name) for file in unread):
            continue
        if (rule.pattern or (rule.stage and is_limit)) and not any(map(rule.covers, entries)):
            yield rule
