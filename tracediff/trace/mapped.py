"""Arrays that stay in their files until they are read."""

import math
import mmap
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tracediff.trace.dtypes import Array


def map_array(
    path: Path,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    offset: int = 0,
    order: Literal["C", "F"] = "C",
) -> Array:
    if not math.prod(shape):
        return np.empty(shape, dtype)
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return np.ndarray(shape, dtype, buffer=mapping, offset=offset, order=order)


def release_pages(array: Array) -> None:
    """Give back the pages of a mapped array that were read, so that memory stays bounded."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)
