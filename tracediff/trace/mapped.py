"""Arrays that stay in their files until they are read."""

import math
import mmap
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, Literal

import numpy as np

from tracediff.errors import TracediffError
from tracediff.trace.dtypes import Array

# A mapping costs more than a short read, and holds a file descriptor for as long as it lives.
SMALLEST_MAPPING = 1 << 16
_WRITTEN_AT_ONCE = 1 << 18


def map_array(
    path: Path,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    offset: int = 0,
    order: Literal["C", "F"] = "C",
) -> Array:
    if not math.prod(shape):
        return np.empty(shape, dtype)
    with path.open("rb", buffering=0) as file:
        return map_part(file, dtype, shape, offset, order)


def map_part(
    file: IO[bytes],
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    offset: int,
    order: Literal["C", "F"] = "C",
) -> Array:
    size = math.prod(shape) * dtype.itemsize
    if size < SMALLEST_MAPPING:
        file.seek(offset)
        return np.ndarray(shape, dtype, buffer=file.read(size), order=order)
    lead = offset % mmap.ALLOCATIONGRANULARITY
    mapping = mmap.mmap(file.fileno(), lead + size, access=mmap.ACCESS_READ, offset=offset - lead)
    return np.ndarray(shape, dtype, buffer=mapping, offset=lead, order=order)


def temporary_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Zeros in an unlinked file, for a tensor that is too large to keep in memory."""
    size = math.prod(shape) * dtype.itemsize
    try:
        with TemporaryFile() as file:
            # Really written: a full disk would otherwise kill the process at some later store.
            for start in range(0, size, _WRITTEN_AT_ONCE):
                file.write(bytes(min(_WRITTEN_AT_ONCE, size - start)))
            file.flush()
            return np.asarray(np.memmap(file, np.uint8, "r+")).view(dtype).reshape(shape)
    except OSError as error:
        raise TracediffError(
            f"cannot keep a tensor of {size:,} bytes in a temporary file: {error.strerror}. "
            "Set TMPDIR to a folder with room for it."
        ) from None


def release_pages(array: Array) -> None:
    """Give back the pages of a mapped array that were read, so that memory stays bounded."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)
