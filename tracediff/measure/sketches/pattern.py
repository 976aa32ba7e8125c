"""The random choices of a sketch. They are part of the format, so no library makes them."""

from functools import lru_cache

import numpy as np

from tracediff.trace.dtypes import Array
from tracediff.trace.sketch import MOST_SUMS, SAMPLE_SIZE

SAMPLE_SEED, REAL_SEED, IMAGINARY_SEED = 1, 2, 3
CODES = 1 << 12
_CODES_IN_WORD = 4

_LEVELS = np.arange(CODES) // MOST_SUMS
WEIGHTS = np.where(_LEVELS % 2, -1, 1) * (1 + (_LEVELS // 2 - 7.5) / 64)
"""For each code. Unlike plain signs, these seldom let two equal errors cancel."""


def splitmix64(seed: int, start: int, stop: int) -> Array:
    """A stretch of the generator's outputs, which needs none of those before it."""
    words: Array = np.arange(start + 1, stop + 1, dtype=np.uint64)
    words *= np.uint64(0x9E3779B97F4A7C15)
    words += np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words ^= words >> np.uint64(shift)
        words *= np.uint64(factor)
    words ^= words >> np.uint64(31)
    return words


def codes(seed: int, start: int, stop: int) -> Array:
    """For each of these elements, the number that picks its sum and its weight."""
    first, skipped = divmod(start, _CODES_IN_WORD)
    words = splitmix64(seed, first, -(-stop // _CODES_IN_WORD))
    quarters = words.astype("<u8", copy=False).view("<u2")[skipped : skipped + stop - start]
    return np.asarray(quarters & (CODES - 1))


def sums_of_codes(count: int) -> Array:
    """For each code, which of its group's sums it goes into."""
    return np.arange(CODES) % MOST_SUMS % count


@lru_cache(maxsize=1024)
def stored_positions(size: int) -> Array:
    """The first and the last, which no transposition moves, and one from each stretch between."""
    count = SAMPLE_SIZE - 2
    edges = np.array([1 + n * (size - 2) // count for n in range(count + 1)])
    offsets = splitmix64(SAMPLE_SEED, 0, count) % np.diff(edges).astype(np.uint64)
    return np.concatenate([[0], edges[:-1] + offsets.astype(np.int64), [size - 1]])
