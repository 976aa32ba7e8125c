"""How far two correct trainings may move apart, in the steps that are not kept in full.

Training is chaotic, so a step is allowed a multiple of the drift that was seen a few steps before.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, count, pairwise, takewhile
from statistics import pstdev

from tracediff.align.model import Pair, weight_key
from tracediff.align.side import owner_key
from tracediff.grouping import grouped
from tracediff.judge import tuning
from tracediff.judge.context import PairContext, first_update
from tracediff.judge.history import History, is_loss, pooled_error, remembered
from tracediff.judge.model import Problem, Reason, Ruling
from tracediff.measure.measurement import Measurement
from tracediff.trace.model import Role
from tracediff.trace.stages import Stage

_ErrorsIn = Callable[[History, int], Iterable[float]]


def allowed_in_loss(history: History, step: int) -> float:
    """The relative error that a step's loss may have."""
    if not (step and history.has_error):
        return 0.0
    seen = _seen_before(history, step, _errors_that_move_the_loss)
    # It may grow by as much as the reference's own loss differs from one batch to the next.
    losses = [ref for ref, _ in _recent_losses(history)]
    most = seen + max([tuning.MOST_ADDED_LOSS_DRIFT, *(_gap(*two) for two in pairwise(losses))])
    return min(max(tuning.DRIFT_GROWTH_GAIN * seen, tuning.LEAST_LOSS_DRIFT), most)


def allowed_in_outputs(history: History, step: int, *, is_evaluation: bool) -> float:
    """The relative error that a model's outputs may have in a step."""
    if not history.has_error:
        return 0.0
    seen, least = seen_in_outputs(history, step), tuning.LEAST_OUTPUT_DRIFT
    if is_evaluation:
        least = max(least, tuning.EVALUATION_DRIFT * _weight_error(history))
    return min(max(tuning.DRIFT_GROWTH_GAIN * seen, least), seen + tuning.MOST_ADDED_OUTPUT_DRIFT)


def seen_in_outputs(history: History, step: int) -> float:
    """The largest error of a model's outputs up to a few steps before this one."""
    return _seen_before(history, step, _output_errors)


def allowed_in_updates(history: History, step: int) -> float:
    """The share of its updates that a weight may be off by, up to a step.

    An error e in the outputs takes a share e of the ReLUs across zero, which moves a gradient by
    its root.
    """
    if not history.has_error:
        return tuning.LEAST_UPDATE_DRIFT_IF_EQUAL
    seen = max(seen_in_updates(history, step), math.sqrt(seen_in_outputs(history, step)))
    return max(tuning.DRIFT_GROWTH_GAIN * seen, tuning.LEAST_UPDATE_DRIFT)


def seen_in_updates(history: History, step: int) -> float:
    """The largest error of a matrix's update, in the full steps and up to a few before this one."""
    return max(_error_of_first_updates(history), _seen_before(history, step, _update_errors))


def seen_by_the_end(history: History) -> float:
    """The largest error of a model's outputs in all of a training. Results are judged last."""
    return seen_in_outputs(history, last_step(history))


def last_step(history: History) -> int:
    """A step number past the end, late enough that `_seen_before` covers every step."""
    return _last_step(history) + tuning.DRIFT_LAG


@remembered
def _last_step(history: History) -> int:
    return max(pair.reference.entry.step for pair in history.measured)


def _update_errors(history: History, step: int) -> Iterator[float]:
    for ruling in history.agreeing_floats(step, Stage.UPDATES):
        if ruling.entry.role is Role.WEIGHT_SAMPLE:
            yield ruling.measurement.typical_row
        elif len(ruling.entry.shape) > 1:
            yield ruling.checks[0].error or 0.0


@remembered
def _error_of_first_updates(history: History) -> float:
    """The largest error of a matrix's update in the fully recorded steps that begin a training."""
    steps = takewhile(lambda step: history.of_stage(step, Stage.GRADIENTS), count())
    return max((error for step in steps for error in _update_errors(history, step)), default=0.0)


def walk_by_noise(history: History, gradients: Sequence[Ruling] | None) -> float:
    """How far noise alone moves a bias with these gradients, a full step at a time."""
    if gradients is None or not history.has_error:
        return 0.0
    rates = {run.step: run.settings.get("lr") for run in history.reference.trace.optimizer_runs}
    steps = [rate for rate in rates.values() if isinstance(rate, float)]
    is_noise = any(ruling.is_excused_as(Reason.ZERO_GRADIENT) for ruling in gradients)
    return sum(steps) if is_noise else tuning.NOISY_STEPS * math.hypot(*steps)


def fall_of(history: History, pair: Pair) -> float:
    """The factor, at least 1, on the allowance of a loss that has fallen far below its peak.

    Such a loss keeps its absolute error, so its relative error grows.
    """
    size = history.measured[pair].size
    largest = _largest_losses(history).get(pair, size)
    return max(1.0, tuning.FALLEN_LOSS_SHARE * largest / size) if size else 1.0


def too_noisy(ruling: Ruling, context: PairContext) -> Problem | None:
    """Whether two trainings' mean losses are too far apart for a passing loss to mean anything."""
    step, history = context.entry.step, context.history
    if not step:
        return None
    recent = [*_recent_losses(history), _sizes(ruling)][-tuning.MOST_RECENT_LOSSES :]
    apart = _gap(*map(sum, zip(*recent, strict=True)))
    if len(recent) == tuning.MOST_RECENT_LOSSES:
        # Less twice its standard error, since runs that have parted win batches by chance.
        gaps = [math.copysign(_gap(ref, cand), ref - cand) for ref, cand in recent]
        apart -= 2 * pstdev(gaps) / math.sqrt(len(recent))
    is_far = apart / fall_of(history, context.pair) > tuning.MOST_JUDGED_LOSS_DRIFT
    return Problem.DRIFTED_APART if is_far else None


def error_once_divided(measured: Measurement, count: int) -> float:
    """The relative error of a loss, if one side divided it by `count` and the other did not."""
    small, large = sorted([measured.reference_size, measured.candidate_size])
    return abs(count * small - large) / large


@remembered
def losses_in_step(history: History) -> dict[int, int]:
    """How many losses each step has, one for each micro-batch."""
    losses = (p.reference.entry for p in history.measured if p.reference.entry.role is Role.LOSS)
    return {step: len(own) for step, own in grouped(losses, lambda entry: entry.step).items()}


def _seen_before(history: History, step: int, errors_in: _ErrorsIn) -> float:
    """The largest error up to some steps ago, so that a steady bend cannot raise its allowance."""
    if not step:
        return 0.0
    largest, last = _running_largest(history, errors_in), max(step - tuning.DRIFT_LAG, 0)
    for earlier in range(len(largest), last + 1):
        largest.append(max([*largest[-1:], *errors_in(history, earlier)], default=0.0))
    return largest[last]


@remembered
def _running_largest(history: History, errors_in: _ErrorsIn) -> list[float]:
    """Where `_seen_before` keeps its answer for each step that has been judged."""
    return []


def _output_errors(history: History, step: int) -> Iterator[float]:
    return (r.measurement.typical_row for r in history.agreeing_floats(step, Stage.LOGITS))


def _errors_that_move_the_loss(history: History, step: int) -> Iterator[float]:
    first, last = (bisect_left(history.losses, n, key=_step_of) for n in (step, step + 1))
    for ruling in history.losses[first:last]:
        error = ruling.measurement.relative_error
        if ruling.is_excused_as(Reason.DIVIDED_LOSS):
            error = error_once_divided(ruling.measurement, losses_in_step(history)[step])
        yield error / fall_of(history, ruling.pair)
    for ruling in history.agreeing_floats(step, Stage.LOGITS):
        if not history.is_brief(ruling.pair):
            yield ruling.measurement.relative_error


def _step_of(ruling: Ruling) -> int:
    return ruling.entry.step


def _recent_losses(history: History) -> list[tuple[float, float]]:
    """The sizes of the last losses that agreed, oldest first."""
    return list(map(_sizes, history.losses[-tuning.MOST_RECENT_LOSSES :]))


def _sizes(loss: Ruling) -> tuple[float, float]:
    ref, cand = loss.measurement.reference_size, loss.measurement.candidate_size
    return ref, ref if loss.excuse else cand


@remembered
def _largest_losses(history: History) -> dict[Pair, float]:
    """For each loss, the largest up to and including it."""
    sizes = {pair: measured.size for pair, measured in history.measured.items() if is_loss(pair)}
    return dict(zip(sizes, accumulate(sizes.values(), max), strict=True))


@remembered
def _weight_error(history: History) -> float:
    """The largest error of any module's weights, in the full steps before the first brief one."""
    brief = (pair.reference.entry.step for pair in history.measured if history.is_brief(pair))
    first_brief = min(step for step in brief if step > first_update(history))
    updates = (
        ruling
        for ruling in history.rulings
        if ruling.entry.stage is Stage.UPDATES and ruling.entry.role is Role.PARAMETER
        if ruling.status.agrees and ruling.entry.step < first_brief
    )
    modules = grouped(updates, lambda r: (r.entry.step, owner_key(weight_key(r.entry))))
    return max(map(pooled_error, modules.values()), default=0.0)


def _gap(a: float, b: float) -> float:
    return abs(a - b) / (max(a, b) or 1.0)
