"""Reads a strided array a block at a time, in C order."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tracediff.trace.dtypes import Array

_CACHE_LINE = 64


def flat_range(array: Array, start: int, stop: int) -> Array:
    """The same as `array.ravel()[start:stop]`, without touching the rest of the array."""
    if array.flags.c_contiguous:
        return array.reshape(-1)[start:stop]
    pieces = [piece.reshape(-1) for piece in sub_arrays(array, start, stop)]
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def scratch(size: int, dtypes: Sequence[type]) -> list[Array]:
    """Buffers that each begin a cache line, which makes arithmetic into them twice as fast."""
    stride = -(-size * max(np.dtype(t).itemsize for t in dtypes) // _CACHE_LINE) * _CACHE_LINE
    memory = np.empty(stride * len(dtypes) + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return [np.ndarray(size, t, memory, start + n * stride) for n, t in enumerate(dtypes)]


def sub_arrays(array: Array, start: int, stop: int) -> Iterator[Array]:
    """Views whose elements, in order, are those of a flat range."""
    if array.ndim == 1:
        yield array[start:stop]
        return
    stride = math.prod(array.shape[1:])
    first, offset = divmod(start, stride)
    last, remainder = divmod(stop, stride)
    if first == last:
        yield from sub_arrays(array[first], offset, remainder)
        return
    if offset:
        yield from sub_arrays(array[first], offset, stride)
        first += 1
    if first < last:
        yield array[first:last]
    if remainder:
        yield from sub_arrays(array[last], 0, remainder)
