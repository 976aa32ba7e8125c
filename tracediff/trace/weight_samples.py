"""The few elements of each matrix that show its updates in the steps that are not kept in full.

They lie on its diagonal, so a transposed matrix has the same ones. `docs/format.md` specifies them.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from tracediff.trace.dtypes import Array

NAME = "sampled weights"
WIDTH = 16
_STEP_BITS = 5


def is_due(step: int) -> bool:
    """Each of the first 32 steps, and then 16 for each doubling, so a long training pays little."""
    return not step % (1 << max(step.bit_length() - _STEP_BITS, 0))


def grid(shape: Sequence[int]) -> tuple[slice, ...] | None:
    """The part of a weight that holds its sample. None unless it has two axes or more."""
    if sum(size > 1 for size in shape) < 2:
        return None
    return tuple(slice(None, None, max(size // WIDTH, 1)) for size in shape)


def diagonal(part: Array) -> Array:
    """The sample of a weight, from its `grid`."""
    sample: Array = part[_diagonal_of(part.shape)]
    return sample


@lru_cache(maxsize=256)
def _diagonal_of(shape: tuple[int, ...]) -> tuple[Array, ...]:
    return tuple(np.arange(WIDTH) * size // WIDTH for size in shape)
