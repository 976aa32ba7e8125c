"""The reference's values, put into the candidate's layout."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tracediff.align.model import Pair
from tracediff.measure.layouts import arrange
from tracediff.trace.dtypes import Array


@dataclass(frozen=True)
class Feed:
    values: Array
    where: Array | None = None
    """False where the candidate keeps its own value: at padding, and in parts with no partner."""

    @classmethod
    def of(cls, pairs: Sequence[Pair]) -> "Feed":
        """`pairs` each cover one part of the same tensor of the candidate."""
        entry = pairs[0].candidate.entry
        parts = [plain_values(pair.reference.read()) for pair in pairs]
        if not pairs[0].candidate.layout and pairs[0].keep is None:
            return cls(parts[0])
        values, where = np.zeros(entry.size, parts[0].dtype), np.zeros(entry.size, bool)
        positions = np.arange(entry.size).reshape(entry.shape)
        for pair, part in zip(pairs, parts, strict=True):
            targets = arrange(positions, pair.candidate.layout).reshape(part.shape)
            values[targets] = part
            where[targets] = True if pair.keep is None else pair.keep
        return cls(values.reshape(entry.shape), None if where.all() else where.reshape(entry.shape))


def can_be_fed(pair: Pair) -> bool:
    """Values cannot be put back into codes and scales."""
    return pair.is_measurable and pair.reference.size > 0 and not pair.candidate.entry.packing


def plain_values(values: Array) -> Array:
    """In a type that every framework takes from NumPy, and that loses nothing."""
    is_narrow_float = values.dtype.name.startswith(("float", "bfloat")) and values.itemsize < 4
    return values.astype(np.float32) if is_narrow_float else np.array(values)
