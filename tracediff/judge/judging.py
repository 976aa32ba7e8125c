"""Judges a whole alignment."""

from collections.abc import Collection, Iterator
from functools import cache

from tracediff.align.model import Alignment
from tracediff.align.side import Side
from tracediff.config.settings import Config
from tracediff.config.tolerances import tolerance_for
from tracediff.judge.blame import Blame
from tracediff.judge.coverage import gaps
from tracediff.judge.ledger import Ledger
from tracediff.judge.model import Divergence, Gap, Judgement, Status, Verdict
from tracediff.judge.pair_judge import PairJudge
from tracediff.judge.pairs.effective_updates import with_effective_updates
from tracediff.judge.pairs.loss_scale import without_loss_scale
from tracediff.judge.pairs.measuring import measure_in_order
from tracediff.judge.pairs.order import in_order_of_cause
from tracediff.judge.propagation import ErrorPropagation
from tracediff.judge.quantized.rule import with_parts
from tracediff.judge.rounding.baseline import Baseline
from tracediff.judge.rules.replicas import with_worst_replicas
from tracediff.judge.rules.sanity import SANITY_RULES, sanity_gaps
from tracediff.judge.ruling_index import RulingIndex
from tracediff.judge.sketched import beyond_sketches, open_questions
from tracediff.text import selects
from tracediff.trace.model import Entry
from tracediff.trace.stages import Stage

_ON_THE_WAY = (Stage.INPUTS, Stage.ACTIVATIONS)
_OF_THE_FORWARD_PASS = {Stage.ACTIVATIONS, Stage.LOGITS, Stage.LOSS}


def judge(
    alignment: Alignment, config: Config, stages: Collection[Stage], baseline: Baseline
) -> Judgement:
    """Judge the given stages, or all of them."""

    def is_selected(entry: Entry) -> bool:
        return not stages or entry.stage in stages

    def is_evidence(entry: Entry) -> bool:
        """What the forward pass is allowed depends on the rounding seen on the way."""
        return entry.stage in _ON_THE_WAY and not _OF_THE_FORWARD_PASS.isdisjoint(stages)

    provisional = alignment.reference.provisional | alignment.candidate.provisional
    wanted = [
        pair
        for pair in with_worst_replicas(with_effective_updates(alignment.pairs))
        if is_selected(pair.reference.entry) or is_evidence(pair.reference.entry)
        if provisional.isdisjoint(pair.entries)
    ]
    selected = [pair for pair in wanted if is_selected(pair.reference.entry)]
    tolerance_of = cache(lambda pair: tolerance_for(config.tolerances, *pair.entries))
    reference = Side(alignment.reference)
    judged = in_order_of_cause(
        (pair for pair in wanted if not tolerance_of(pair).ignore), reference
    )
    judged, on_scaling = without_loss_scale(judged, alignment)
    pairs = [pair for pair in judged if is_selected(pair.reference.entry)]
    alone = [item for item in alignment.unpaired if is_selected(item.entry)]
    unpaired = [item for item in alone if not tolerance_for(config.tolerances, item.entry).ignore]

    hidden = beyond_sketches(judged)
    unmeasured = {pair: why for pair, why in hidden.items() if is_selected(pair.reference.entry)}
    evidence = measure_in_order(
        with_parts({pair: tolerance_of(pair) for pair in judged if pair not in hidden})
    )
    index = RulingIndex(
        alignment, reference, {pair: m for pair, (m, _) in evidence.items()}, baseline
    )
    propagation = ErrorPropagation(index, hidden)
    pair_judge, blame = PairJudge(index, propagation), Blame(index, propagation)
    divergences: dict[tuple[Stage, str], Divergence] = {}
    for pair, (_, tolerance) in evidence.items():
        if not is_selected(pair.reference.entry):
            pair_judge.note_rounding(pair, tolerance)
            continue
        ruling = pair_judge.rule_on(pair, tolerance)
        if ruling.status is Status.FAIL or (ruling.status is Status.INCONCLUSIVE and ruling.reason):
            divergence = blame.divergence(ruling)
            divergences.setdefault((ruling.entry.stage, divergence.reference), divergence)

    lone = [item.entry for item in unpaired if item.side == "candidate"]
    unsound = sanity_gaps(lone, alignment.candidate.entries, config)
    undecided = open_questions(index.rulings, unmeasured, config)
    set_aside = {pair.reference.entry for pair in alignment.pairs} - {
        r.entry for r in index.rulings
    }
    ledger = Ledger(alignment, reference, index.rulings, unpaired, set_aside)
    missing = gaps(alignment, reference, pairs, unpaired, config, stages)
    return Judgement(
        alignment=alignment,
        rulings=index.rulings,
        unpaired=unpaired,
        divergences=sorted(
            divergences.values(), key=lambda divergence: divergence.ruling.status is not Status.FAIL
        ),
        gaps=[
            *(missing or ledger.open_values()),  # A gap explains whatever is open.
            *unsound,
            *undecided,
            *_isolated_but_unjudged(alignment, stages),
        ],
        warnings=[*alignment.warnings, *on_scaling, *_config_warnings(alignment, config)],
        precision_drops=list(index.precisions.drops(pairs)),
        ignored=len(selected) - len(pairs) + len(alone) - len(unpaired),
        ledger=ledger.states(),
        unmeasured=unmeasured,
    )


def _isolated_but_unjudged(alignment: Alignment, stages: Collection[Stage]) -> Iterator[Gap]:
    """A replay has replaced each module's result, so the model's own shows no module's fault."""
    if Stage.ACTIVATIONS in stages or {Stage.LOGITS, Stage.LOSS}.isdisjoint(stages):
        return
    if any(entry.fed and entry.stage is Stage.ACTIVATIONS for entry in alignment.candidate):
        problem = "the candidate was replayed with --isolate, so only its activations show a fault"
        yield Gap(f"{problem}. Add --stage activations", Verdict.INCONCLUSIVE)


def _config_warnings(alignment: Alignment, config: Config) -> Iterator[str]:
    entries = [*alignment.reference, *alignment.candidate]
    unread = [*alignment.reference.unread, *alignment.candidate.unread]
    if config.found_at:
        yield f"the settings in {config.found_at} apply"
    for rule in config.tolerances:
        is_limit = not rule.values.keys() <= {*SANITY_RULES, "ignore"}
        if rule.pattern and any(selects(rule.pattern, file.name) for file in unread):
            continue
        if (rule.pattern or (rule.stage and is_limit)) and not any(map(rule.covers, entries)):
            yield f"the tolerance for {rule} matches no tensor"
