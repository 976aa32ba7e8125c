"""Reads arrays in C order, quickly and with few of a file's pages in memory."""

from collections.abc import Iterator, Sequence
from tempfile import TemporaryFile

import numpy as np

from tracediff.errors import TracediffError
from tracediff.measure import native
from tracediff.measure.blocks import sub_arrays
from tracediff.trace.dtypes import Array
from tracediff.trace.mapped import release_pages

_WINDOW_BYTES = 1 << 23
_LARGEST_COPY_BYTES = 1 << 25
# To read one element, the kernel may map the 2 MB around it.
_PLACES_AT_ONCE = 16
_SHORTEST_TILE = 8
_NUMPY_TILE = 64


def gathered(array: Array, spans: Sequence[tuple[int, int]]) -> Iterator[Array]:
    """`array.ravel()[start:stop]` for each span, contiguous, and valid until the next is taken."""
    if array.flags.c_contiguous:
        yield from (array.reshape(-1)[start:stop] for start, stop in spans)
        return
    room = np.empty(max((stop - start for start, stop in spans), default=0), array.dtype)
    for span in spans:
        filled = 0
        for source in sub_arrays(array, *span):
            _copy_by_windows(source, room[filled : filled + source.size].reshape(source.shape))
            filled += source.size
        yield room[:filled]


def in_blocks(array: Array, length: int) -> Iterator[Array]:
    """All of `array.ravel()`, in blocks that are each valid until the next is taken."""
    stretch = length * max(_WINDOW_BYTES // array.itemsize // length, 1)
    spans = [(start, min(start + stretch, array.size)) for start in range(0, array.size, stretch)]
    for values in gathered(array, spans):
        yield from (values[start : start + length] for start in range(0, values.size, length))
        release_pages(array)


def elements_at(array: Array, places: Array) -> Array:
    """The same as `array.flat[places]`, for places that lie all over a file."""
    at_once = _PLACES_AT_ONCE if array.nbytes > _LARGEST_COPY_BYTES else max(len(places), 1)
    values = np.empty(len(places), array.dtype)
    for start in range(0, len(places), at_once):
        values[start : start + at_once] = array.flat[places[start : start + at_once]]
        release_pages(array)
    return values


def reshaped(array: Array, shape: tuple[int, ...]) -> Array:
    """The same as `array.reshape(shape)`, but a large copy goes to a temporary file."""
    if array.nbytes <= _LARGEST_COPY_BYTES:
        return array.reshape(shape)
    try:
        return array.reshape(shape, copy=False)
    except ValueError:
        return _spilled(array).reshape(shape)


def _spilled(array: Array) -> Array:
    step = _LARGEST_COPY_BYTES // 2 // array.itemsize
    spans = [(start, min(start + step, array.size)) for start in range(0, array.size, step)]
    try:
        with TemporaryFile() as file:
            for values in gathered(array, spans):
                file.write(values.view(np.uint8).data)
                release_pages(array)
            file.flush()
            return np.asarray(np.memmap(file, np.uint8, "r")).view(array.dtype)
    except OSError as error:
        raise TracediffError(
            f"cannot rearrange a tensor of {array.nbytes:,} bytes in a temporary file: "
            f"{error.strerror}. Set TMPDIR to a folder with room for it."
        ) from None


def _copy_by_windows(source: Array, target: Array) -> None:
    """A few rows of a transposed matrix lie all over its file, so each stretch is let go again."""
    reaches = [(n - 1) * abs(step) for n, step in zip(source.shape, source.strides, strict=True)]
    if sum(reaches) <= _WINDOW_BYTES:
        _copy(source, target)
        return
    axis = max(range(source.ndim), key=lambda n: abs(source.strides[n]) * (source.shape[n] > 1))
    count = max(_WINDOW_BYTES // 2 // abs(source.strides[axis]), 1)
    for first in range(0, source.shape[axis], count):
        window = (slice(None),) * axis + (slice(first, first + count),)
        _copy_by_windows(source[window], target[window])
        release_pages(source)


def _copy(source: Array, target: Array) -> None:
    last = source.ndim - 1
    long_axes = [n for n in range(source.ndim) if source.shape[n] >= _SHORTEST_TILE]
    nearest = min(long_axes, key=lambda n: abs(source.strides[n]) or np.inf, default=last)
    is_transposed = 0 < abs(source.strides[nearest]) < abs(source.strides[last])
    if not (is_transposed and last in long_axes and source.itemsize <= 8):
        target[...] = source
        return
    source, target = (x.view(f"u{x.itemsize}").swapaxes(nearest, -2) for x in (source, target))
    if native.kernel is not None:
        native.kernel.transpose(source, target)
        return
    for left in range(0, source.shape[-1], _NUMPY_TILE):
        target[..., left : left + _NUMPY_TILE] = source[..., left : left + _NUMPY_TILE]
