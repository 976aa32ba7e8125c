"""Leaves out the fills that stand for minus infinity, as in masked scores.

A fill of -1e9 would make any error beside it look tiny, and two ports need not use the same one.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from tracediff.align.model import Pair
from tracediff.measure.bands import Source
from tracediff.measure.differences import plain
from tracediff.measure.engine import BLOCK
from tracediff.measure.executor import Task, run_all
from tracediff.measure.measurement import Measurement
from tracediff.measure.rows import Pieces
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array
from tracediff.trace.stages import Stage

_STAGES = (Stage.INPUTS, Stage.ACTIVATIONS, Stage.LOGITS)
_LOWEST = (65504.0, 3.3895e38, 3.4028e38)
_FILLS = np.sort([*10.0 ** np.arange(4, 39), *_LOWEST, *np.divide(_LOWEST, 2)])
_BETWEEN_FILLS = (_FILLS[1:] + _FILLS[:-1]) / 2
_SMALLEST = 0.99 * _FILLS[0]
_SUSPICIOUS_SIZE = 10
_LARGEST = 1 << 27


def without_fills(measured: Mapping[Pair, Measurement]) -> dict[Pair, Pair]:
    """For each pair that has fills, one that masks them."""
    suspects = [pair for pair in measured if _may_have_fills(pair, measured[pair])]
    tasks = (
        Task(partial(_shared_fills, pair.reference, pair.candidate), pair.reference.size)
        for pair in suspects
    )
    found = zip(suspects, run_all("Finding masks", tasks), strict=True)
    return {pair: _masked(pair, bits) for pair, bits in found if bits is not None}


def _may_have_fills(pair: Pair, measured: Measurement) -> bool:
    if not (pair.is_measurable and pair.reference.entry.stage in _STAGES):
        return False
    if {pair.reference.dtype.kind, pair.candidate.dtype.kind} != {"float"}:
        return False
    if pair.reference.size > _LARGEST:
        return False
    if measured.unequal_non_finite or measured.size <= _SUSPICIOUS_SIZE:
        return bool(measured.unequal_non_finite)
    # No element is larger than its row's norm, which spares most tensors a second reading.
    largest_norm = float(measured.row_sizes.max()) * math.sqrt(pair.reference.size)
    return bool(measured.reference_infinities or largest_norm >= _SMALLEST)


def _shared_fills(reference: View, candidate: View) -> Array | None:
    """A bit for each place, set where both have a fill. None if that is nowhere or everywhere."""
    pieces = Pieces(reference.size, BLOCK, BLOCK)
    bits, count = [], 0
    for band in Source(reference, candidate, None).bands(pieces, pieces.all):
        ours = _fills_in(plain(band.a, reference.dtype))
        theirs = _fills_in(plain(band.b, candidate.dtype))
        if ours is None or theirs is None:
            return None
        shared = ours & theirs
        bits.append(np.packbits(shared))
        count += int(np.count_nonzero(shared))
    return np.concatenate(bits) if 0 < count < reference.size else None


def _fills_in(values: Array) -> Array | None:
    """None if there are values as low that are no fills."""
    fills: Array = values < -float(_SMALLEST)
    low = -np.unique(values[fills]).astype(np.float64)
    finite = low[low < 1.01 * _FILLS[-1]]
    # A fill is a round number or a type's lowest, and what was added to it is small.
    nearest = _FILLS[np.searchsorted(_BETWEEN_FILLS, finite)]
    return fills if (np.abs(finite / nearest - 1) < 0.01).all() else None


def _masked(pair: Pair, bits: Array) -> Pair:
    view = pair.reference
    keep = np.unpackbits(~bits, count=view.size).view(bool).reshape(view.shape)
    # The mask is kept until the report, and is mostly the same for every head.
    for axis in range(keep.ndim - 2):
        first, *others = np.split(keep, keep.shape[axis], axis)
        if all(np.array_equal(first, other) for other in others):
            keep = first.copy()
    return replace(pair, keep=keep if pair.keep is None else pair.keep & keep)
