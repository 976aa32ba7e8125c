"""Recognises the values that stand for minus infinity, as in masked scores."""

import numpy as np

from tracediff.trace.dtypes import Array

_LOWEST = (65504.0, 3.3895e38, 3.4028e38)
_FILLS = np.sort([*10.0 ** np.arange(4, 39), *_LOWEST, *np.divide(_LOWEST, 2)])
_BETWEEN_FILLS = (_FILLS[1:] + _FILLS[:-1]) / 2
SMALLEST_FILL = float(0.99 * _FILLS[0])


def fills_in(values: Array) -> Array | None:
    """None if there are values as low that are no fills."""
    fills: Array = values < -SMALLEST_FILL
    low = -np.unique(values[fills]).astype(np.float64)
    finite = low[low < 1.01 * _FILLS[-1]]
    # A fill is a round number or a type's lowest, and what was added to it is small.
    nearest = _FILLS[np.searchsorted(_BETWEEN_FILLS, finite)]
    return fills if (np.abs(finite / nearest - 1) < 0.01).all() else None
