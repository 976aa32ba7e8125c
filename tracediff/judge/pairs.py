"""Gets an alignment's pairs ready to be judged: reviewed, in the order of cause, and measured."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tracediff.align.model import (
    SIDES,
    Alignment,
    Pair,
    PairKind,
    TokenMismatch,
    Unpaired,
    weight_key,
)
from tracediff.align.ranks.values import whole_of
from tracediff.align.side import Side
from tracediff.config.tolerances import Tolerance
from tracediff.grouping import grouped
from tracediff.judge import tuning
from tracediff.judge.checks import closeness_for, replicas_of
from tracediff.judge.excuses.boundaries import other_quantities, stale_buffers
from tracediff.judge.excuses.ends import by_their_ends
from tracediff.judge.excuses.forms import unlike_loss_totals
from tracediff.judge.excuses.results import other_results
from tracediff.judge.excuses.ties import is_at_near_tie
from tracediff.judge.model import Excuse
from tracediff.judge.quantized.formats import QuantizedPair
from tracediff.judge.settings import differing_optimizer_settings
from tracediff.measure.bands import SharedPair
from tracediff.measure.differences import plain
from tracediff.measure.engine import BLOCK, Request, measure, measure_all
from tracediff.measure.executor import Task, run_all
from tracediff.measure.fill_values import SMALLEST_FILL, fills_in
from tracediff.measure.measurement import Closeness, Measurement
from tracediff.measure.rows import Pieces
from tracediff.measure.values import Obstacle, obstacle
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array
from tracediff.trace.model import Entry, Role
from tracediff.trace.stages import BEFORE_BACKWARD, FORWARD, Stage

_PLACES = {stage: place for place, stage in enumerate(Stage)}


def reviewed(alignment: Alignment) -> tuple[Alignment, dict[Pair, Excuse]]:
    """The alignment with just the pairs that ought to agree, and the excuses of those that left.

    A pair leaves if its tensors are not the same quantity, and so does one that was inferred from
    it. Two tokens join if no chance can have parted them.
    """
    given, (alignment, excused) = alignment, by_their_ends(alignment)
    excused |= other_quantities(alignment) | unlike_loss_totals(alignment)
    excused |= other_results(alignment) | stale_buffers(alignment)
    kept = [p for p in alignment.pairs if not any(x in excused for x in (p, *p.basis))]
    chosen = [x.choices for x in alignment.token_mismatches if x.choices and _must_be_equal(x)]
    if alignment is given and not (excused or chosen):
        return alignment, {}
    pairs = [*kept, *chosen]
    has_totals = any(pair.kind is PairKind.LOSS_TOTALS for pair in pairs)
    summed = alignment.summed_losses if has_totals else ()
    taken = {*summed, *(entry for pair in pairs for entry in pair.entries)}
    known = {item.entry: item for item in alignment.unpaired}
    lone = [
        known.get(entry) or Unpaired(side, entry, "not the same quantity as its counterpart")
        for side, trace in zip(SIDES, alignment.traces, strict=True)
        for entry in trace
        if entry not in taken or (entry in known and entry.role is not Role.RESULT)
        if not any(entry in pair.entries for pair in chosen)
    ]
    token_mismatches = [replace(mismatch, choices=None) for mismatch in alignment.token_mismatches]
    alignment = replace(alignment, pairs=pairs, unpaired=lone, token_mismatches=token_mismatches)
    return replace(alignment, summed_losses=summed, distances={}), excused


def _must_be_equal(mismatch: TokenMismatch) -> bool:
    """Whether the scores are so exact that not even a tie which no tensor shows can have tipped."""
    is_exact = mismatch.noise is not None and mismatch.noise <= tuning.MOST_QUIET_LOGITS_ERROR
    return is_exact and not is_at_near_tie(mismatch)


def pairs_to_judge(alignment: Alignment) -> list[Pair]:
    """The alignment's pairs with the values that count, and the settings that differ."""
    pairs = map(_with_worst_replicas, _with_effective_updates(alignment.pairs))
    return [*pairs, *differing_optimizer_settings(*alignment.traces)]


def _with_worst_replicas(pair: Pair) -> Pair:
    """Where a side's replicas differ, the pair of the one that is farthest from the other side."""
    if not any(map(whole_of, pair.entries)):
        return pair
    if not pair.is_measurable or obstacle(*pair.views, pair.keep):
        return pair

    def badness(rival: Pair) -> tuple[int, float]:
        measured = measure(*rival.views, rival.keep)
        return measured.unequal_non_finite, measured.error_size

    for side in reversed(SIDES):
        if len(replicas := replicas_of(getattr(pair, side))) > 1:
            pair = max((pair.replace(**{side: view}) for view in replicas), key=badness)
    return pair


def _with_effective_updates(pairs: Sequence[Pair]) -> list[Pair]:
    """With each update as what the next step used, which a program may have changed or dropped."""
    used = {
        _moment(pair, pair.reference.entry.step): pair
        for pair in reversed(pairs)
        if pair.reference.entry.stage is Stage.PARAMETERS
    }

    def effective(pair: Pair) -> Pair:
        entry = pair.reference.entry
        if entry.stage is not Stage.UPDATES or entry.role is not Role.PARAMETER:
            return pair
        later = used.get(_moment(pair, entry.step + 1))
        if later is None or pair.candidate.entry.fed:
            return pair
        ref = _as_update(pair.reference, later.reference)
        return pair.replace(reference=ref, candidate=_as_update(pair.candidate, later.candidate))

    return list(map(effective, pairs))


def _moment(pair: Pair, step: int) -> object:
    return step, *((weight_key(entry), entry.dtype, entry.shape) for entry in pair.entries)


def _as_update(update: View, used: View) -> View:
    entry = update.entry.replace(data=used.entry.data, checksum=used.entry.checksum)
    return View(entry, update.layout)


def in_order_of_cause(pairs: Iterable[Pair], reference: Side) -> list[Pair]:
    """By step: inputs, parameters, forward, loss, backward, optimizer, updates. Then results."""
    trace = reference.trace
    first_calls = {call.step: call.id for call in reversed(list(trace.calls.values()))}
    # A tied weight's gradient is complete only when the backward pass reaches its first use.
    first_uses: dict[object, float] = {}
    for key, entry in reference.weights.items():
        tie = entry.checksum if len(entry.shape) > 1 and entry.checksum else key
        first_uses[tie] = min(first_uses.get(tie, 1.0), reference.position(key))

    def depth(entry: Entry) -> float:
        if entry.call is not None:
            return (reference.last_within[entry.call] + 1 / 2) / len(trace.calls)
        key = weight_key(entry)
        if key not in reference.weights:
            return -entry.id
        return first_uses.get(key) or first_uses.get(reference.weights[key].checksum, 0.0)

    def place(pair: Pair) -> tuple[int, int, float, int, int]:
        entry = pair.reference.entry
        stage, within = entry.stage, 0.0
        if stage is Stage.GRADIENTS and entry.role is not Role.NAMED:
            within = -depth(entry)
        elif entry.role is Role.WEIGHT_SAMPLE:
            within = 1.0  # After the optimizer's settings, which would explain it.
        elif stage in BEFORE_BACKWARD and entry.step in first_calls:
            is_given = stage is Stage.INPUTS and entry.call in (None, first_calls[entry.step])
            stage = Stage.INPUTS if is_given else Stage.ACTIVATIONS
        return entry.step, _PLACES[stage], within, entry.id, pair.candidate.entry.id

    def turn(pair: Pair) -> int:
        """A result is computed from all that its own sources were computed from, and more."""
        entry = pair.reference.entry
        return pair.is_of_results and 1 + len(set(entry.computed_from) - {entry.slot})

    return sorted(pairs, key=lambda pair: (turn(pair), place(pair)))


def unmeasurable(pairs: Iterable[Pair]) -> dict[Pair, Obstacle]:
    """The pairs that only full tensors could compare, each with the reason."""
    found = ((pair, _obstacle_in(pair)) for pair in pairs if pair.is_sampled)
    return {pair: reason for pair, reason in found if reason}


def _obstacle_in(pair: Pair) -> Obstacle | None:
    if pair.is_measurable:
        return obstacle(*pair.views, pair.keep)
    present = pair.present
    return obstacle(present[0], present[0]) if len(present) == 1 else None


def measured_in_order(pairs: Mapping[Pair, Tolerance]) -> dict[Pair, tuple[Measurement, Tolerance]]:
    """Each pair's measurement. Two tensors of one quantised format come after their parts.

    Where no tolerance is given, a pair with fills is replaced by one that masks them.
    """
    every: dict[Pair, Tolerance] = {}
    for pair, given in pairs.items():
        quantized = QuantizedPair.of(pair)
        every |= dict.fromkeys([*(quantized.parts() if quantized else ()), pair], given)
    measured = _measure_all({pair: closeness_for(given, pair) for pair, given in every.items()})
    masked = _without_fills({pair: measured[pair] for pair in every if not every[pair].is_explicit})
    measured |= _measure_all(dict.fromkeys(masked.values(), Closeness()))
    final = {masked.get(pair, pair): given for pair, given in every.items()}
    return {pair: (measured[pair], given) for pair, given in final.items()}


def _measure_all(pairs: Mapping[Pair, Closeness]) -> dict[Pair, Measurement]:
    """Measures the pairs side by side, and those that repeat the same bits only once."""
    measured = dict.fromkeys(pairs, Measurement())
    readable = (pair for pair in pairs if pair.is_measurable or len(pair.present) == 1)
    repeats = list(grouped(readable, lambda pair: (_content(pair), pairs[pair])).values())
    requests = [_request(pair, pairs[pair]) for pair, *_ in repeats]
    for same, found in zip(repeats, measure_all(requests), strict=True):
        for pair in same:
            measured[pair] = found if pair.is_measurable else _against_zeros(found, pair)
    return measured


def _request(pair: Pair, closeness: Closeness) -> Request:
    if pair.is_measurable:
        return Request(pair.reference, pair.candidate, pair.keep, closeness)
    (alone,) = pair.present
    return Request(alone, alone, None, Closeness())


def _against_zeros(alone: Measurement, pair: Pair) -> Measurement:
    """The measurement of a gradient that is absent on the other side, which means zeros."""
    size, is_reference = alone.reference_size, pair.candidate.entry.absent
    return Measurement(
        elements=alone.elements,
        error_size=size,
        reference_size=size if is_reference else 0.0,
        candidate_size=0.0 if is_reference else size,
        unequal_non_finite=alone.reference_nans + alone.reference_infinities,
    )


def _content(pair: Pair) -> Hashable:
    views = pair.reference, pair.candidate
    mask = None if pair.keep is None else (pair.keep.shape, pair.keep.tobytes())
    bits = ((v.entry.checksum or v.entry, v.entry.dtype, v.entry.shape, v.layout) for v in views)
    return *bits, mask


def _without_fills(measured: Mapping[Pair, Measurement]) -> dict[Pair, Pair]:
    """For each pair with fills that stand for minus infinity, one that masks them.

    A fill of -1e9 makes any error beside it look tiny, and two ports need not use the same one.
    """
    suspects = [pair for pair in measured if _may_have_fills(pair, measured[pair])]
    tasks = (
        Task(partial(_shared_fills, pair.reference, pair.candidate), pair.reference.size)
        for pair in suspects
    )
    found = zip(suspects, run_all("Finding masks", tasks), strict=True)
    return {pair: _masked(pair, bits) for pair, bits in found if bits is not None}


def _may_have_fills(pair: Pair, measured: Measurement) -> bool:
    if not measured.unequal_non_finite and measured.size <= tuning.LEAST_SIZE_WITH_FILLS:
        return False
    if not (pair.is_measurable and pair.reference.entry.stage in FORWARD):
        return False
    if {pair.reference.dtype.kind, pair.candidate.dtype.kind} != {"float"}:
        return False
    if pair.reference.size > tuning.MOST_ELEMENTS_WITH_FILLS or pair.is_sampled:
        # A summary has already set its fills aside.
        return False
    if measured.unequal_non_finite:
        return True
    # No element is larger than its row's norm, which spares most tensors a second reading.
    largest_norm = float(measured.rows.sizes.max()) * math.sqrt(pair.reference.size)
    return bool(measured.reference_infinities or largest_norm >= SMALLEST_FILL)


def _shared_fills(reference: View, candidate: View) -> Array | None:
    """A bit for each place, set where both have a fill. None if that is nowhere or everywhere."""
    pieces = Pieces(reference.size, BLOCK, BLOCK)
    bits, count = [], 0
    for band in SharedPair(reference, candidate, None).bands(pieces, pieces.all):
        ref = fills_in(plain(band.a, reference.dtype))
        cand = fills_in(plain(band.b, candidate.dtype))
        if ref is None or cand is None:
            return None
        shared = ref & cand
        bits.append(np.packbits(shared))
        count += int(np.count_nonzero(shared))
    return np.concatenate(bits) if 0 < count < reference.size else None


def _masked(pair: Pair, bits: Array) -> Pair:
    view = pair.reference
    keep = np.unpackbits(~bits, count=view.size).view(bool).reshape(view.shape)
    # The mask is kept until the report, and is mostly the same for every head.
    for axis in range(keep.ndim - 2):
        first, *others = np.split(keep, keep.shape[axis], axis)
        if all(np.array_equal(first, other) for other in others):
            keep = first.copy()
    return pair.replace(keep=keep if pair.keep is None else pair.keep & keep)
