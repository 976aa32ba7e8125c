"""Reads a strided array a block at a time, in C order."""

import math
from collections.abc import Iterator

import numpy as np

from tracediff.trace.dtypes import Array


def flat_range(array: Array, start: int, stop: int) -> Array:
    """The same as `array.ravel()[start:stop]`, without touching the rest of the array."""
    if array.flags.c_contiguous:
        return array.reshape(-1)[start:stop]
    pieces = [piece.reshape(-1) for piece in _pieces(array, start, stop)]
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def _pieces(array: Array, start: int, stop: int) -> Iterator[Array]:
    if array.ndim == 1:
        yield array[start:stop]
        return
    stride = math.prod(array.shape[1:])
    first, offset = divmod(start, stride)
    last, remainder = divmod(stop, stride)
    if first == last:
        yield from _pieces(array[first], offset, remainder)
        return
    if offset:
        yield from _pieces(array[first], offset, stride)
        first += 1
    if first < last:
        yield array[first:last]
    if remainder:
        yield from _pieces(array[last], 0, remainder)
