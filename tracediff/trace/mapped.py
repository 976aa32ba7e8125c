"""Arrays that stay in their files until they are read."""

import math
import mmap
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np

from tracediff.trace.dtypes import Array

# A mapping costs more than a short read, and holds a file descriptor for as long as it lives.
SMALLEST_MAPPING = 1 << 16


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


def release_pages(array: Array) -> None:
    """Give back the pages of a mapped array that were read, so that memory stays bounded."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)
