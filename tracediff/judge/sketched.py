"""What changes when a side is a sketch: errors are estimates, and some questions stay open."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from tracediff.align.model import Pair, weight_key
from tracediff.config.settings import Config
from tracediff.config.tolerances import Tolerance, tolerance_for
from tracediff.grouping import grouped
from tracediff.judge.coverage import MUST_PAIR, is_output
from tracediff.judge.excuses.near_ties import UNSEEN_TIE
from tracediff.judge.model import Check, Gap, Ruling, Verdict
from tracediff.judge.rounding.noise import ERROR, WORST_ROW
from tracediff.judge.rules.plain import is_discrete
from tracediff.measure.measurement import Measurement
from tracediff.measure.sketches.estimates import Estimate
from tracediff.measure.sketches.frames import Obstacle, obstacle
from tracediff.text import listed
from tracediff.trace.stages import FORWARD, Stage

UNSEEN_FORM = "it may be stored in another form, which a sketch of its results cannot show"
_ESTIMATED = (ERROR, WORST_ROW, "rel_l2")
_OF_TRAINING = (Stage.GRADIENTS, Stage.UPDATES)
_WAY_OUT = "Compare the full traces"


def beyond_sketches(pairs: Iterable[Pair]) -> dict[Pair, Obstacle]:
    """The pairs that only full tensors could compare."""
    found = ((pair, _obstacle_in(pair)) for pair in pairs if pair.is_sketched)
    return {pair: reason for pair, reason in found if reason}


def with_margin(checks: Sequence[Check], measured: Measurement) -> list[Check]:
    """So that the chance in an estimate raises no alarm."""
    if not isinstance(measured, Estimate):
        return list(checks)
    return [
        check.replace(allowed=check.allowed * measured.margin)
        if check.quantity in _ESTIMATED
        else check
        for check in checks
    ]


def open_questions(
    rulings: Sequence[Ruling], unmeasured: Mapping[Pair, Obstacle], config: Config
) -> Iterator[Gap]:
    """What keeps a comparison from passing, although nothing was seen to differ."""
    judged = {(ruling.entry.step, ruling.entry.stage) for ruling in rulings}
    has_output = any(is_output(ruling.pair) for ruling in rulings)
    last_run = max((step for step, stage in judged if stage in FORWARD), default=0)
    first_steps = {
        weight_key(p.reference.entry): p.reference.entry.step for p in [*unmeasured][::-1]
    }
    required = [
        entry
        for pair in unmeasured
        for entry in [pair.reference.entry]
        if (is_output(pair) and not has_output)
        or config.requires(entry)
        # What training does to a weight shows only in a later run of the model.
        or (entry.stage in _OF_TRAINING and first_steps[weight_key(entry)] >= last_run)
        or (entry.stage in MUST_PAIR and (entry.step, entry.stage) not in judged)
        or tolerance_for(config.tolerances, *pair.entries).is_explicit
    ]
    for entries in grouped(required, lambda entry: entry.stage).values():
        names = listed(dict.fromkeys(entry.name for entry in entries))
        problem = f"a sketch is not enough to compare {names}. {_WAY_OUT}"
        yield Gap(problem, Verdict.INCONCLUSIVE, entries[0])
    if tipped := next((ruling for ruling in rulings if ruling.reason == UNSEEN_TIE), None):
        problem = f"{UNSEEN_TIE} in {tipped.entry.name}. Give the full trace of one side"
        yield Gap(problem, Verdict.INCONCLUSIVE, tipped.entry)
    if weight := next((ruling for ruling in rulings if ruling.reason == UNSEEN_FORM), None):
        problem = f"{weight.entry.name} differs: {UNSEEN_FORM}. {_WAY_OUT}"
        yield Gap(problem, Verdict.INCONCLUSIVE, weight.entry)
    undecided = [(r.entry, key) for r in rulings if r.status.agrees and (key := _undecided(r))]
    for (entry, key), *others in grouped(undecided, lambda x: (x[0].stage, x[1])).values():
        names = listed(dict.fromkeys([entry.name, *(other.name for other, _ in others)]))
        problem = f"a sketch cannot show that {key} holds for {names}. {_WAY_OUT}"
        yield Gap(problem, Verdict.INCONCLUSIVE, entry)


def _obstacle_in(pair: Pair) -> Obstacle | None:
    if pair.is_measurable:
        return obstacle(pair.reference, pair.candidate, pair.keep)
    present = pair.present
    return obstacle(present[0], present[0]) if len(present) == 1 else None


def _undecided(ruling: Ruling) -> str | None:
    """A given tolerance that was not seen to fail, and that the estimate cannot vouch for."""
    measured, given = ruling.measurement, ruling.tolerance
    if not isinstance(measured, Estimate) or measured.is_identical:
        return None
    if is_discrete(ruling.pair):
        return "mismatch_fraction"
    if given.rel_l2 is not None and (measured.rel_l2 or 0) * measured.margin > given.rel_l2:
        return "rel_l2"
    if given.max_abs is not None and measured.error_ceiling > given.max_abs:
        return "max_abs"
    if given.is_elementwise and measured.error_ceiling > (given.atol or 0):
        return _first_given(given, "mismatch_fraction", "rtol", "atol")
    return _first_given(given, "kl", "top1") or ("argmax" if given.argmax else None)


def _first_given(tolerance: Tolerance, *keys: str) -> str | None:
    return next((key for key in keys if getattr(tolerance, key) is not None), None)
