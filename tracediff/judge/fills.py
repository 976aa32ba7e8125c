"""Leaves out the fills that stand for minus infinity, as in masked scores.

A fill of -1e9 would make any error beside it look tiny, and two ports need not use the same one.
"""

from dataclasses import replace

import numpy as np

from tracediff.align.model import Pair
from tracediff.measure.measurement import Measurement
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array
from tracediff.trace.stages import Stage

_STAGES = (Stage.INPUTS, Stage.ACTIVATIONS, Stage.LOGITS)
_LOWEST = (65504.0, 3.3895e38, 3.4028e38)
_FILLS = np.sort([*10.0 ** np.arange(4, 39), *_LOWEST, *np.divide(_LOWEST, 2)])
_SUSPICIOUS_SIZE = 10
_LARGEST = 1 << 27


def without_fills(pair: Pair, measured: Measurement) -> Pair:
    is_suspicious = measured.size > _SUSPICIOUS_SIZE or measured.unequal_non_finite
    if not (is_suspicious and pair.is_measurable and pair.reference.entry.stage in _STAGES):
        return pair
    if {pair.reference.dtype.kind, pair.candidate.dtype.kind} != {"float"}:
        return pair
    if pair.reference.size > _LARGEST or not (fills := _fills_in(pair.reference)).any():
        return pair
    fills &= _fills_in(pair.candidate)
    if not fills.any() or fills.all():
        return pair
    return replace(pair, keep=~fills if pair.keep is None else pair.keep & ~fills)


def _fills_in(view: View) -> Array:
    values = view.read()
    fills: Array = np.asarray(values < -0.99 * _FILLS[0])
    low = -values[fills].astype(np.float64)
    finite = low[low < 1.01 * _FILLS[-1]]
    # A fill is a round number or a type's lowest, and what was added to it is small.
    nearest = np.abs(np.unique(finite)[:4096, None] / _FILLS - 1).min(axis=1, initial=1.0)
    return fills if (nearest < 0.01).all() else np.zeros_like(fills)
