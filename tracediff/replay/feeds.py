"""The reference's values, put into the candidate's layout."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tracediff.align.model import Pair
from tracediff.measure.layouts import arrange
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array


@dataclass(frozen=True)
class Feed:
    values: Array
    where: Array | None = None
    """False where the candidate keeps its own value: at padding, and in parts with no partner."""

    @classmethod
    def of(cls, pairs: Sequence[Pair]) -> "Feed":
        """`pairs` each cover one part of the same tensor of the candidate."""
        parts = [(pair.candidate, plain_values(pair.reference.read())) for pair in pairs]
        return cls.of_parts(parts, [pair.keep for pair in pairs])

    @classmethod
    def of_parts(
        cls, parts: Sequence[tuple[View, Array]], keeps: Sequence[Array | None] = ()
    ) -> "Feed":
        """`parts` are views of one tensor, with the values for each. `keeps` leave out padding."""
        (first, own), keeps = parts[0], keeps or [None] * len(parts)
        if not first.layout and keeps[0] is None:
            return cls(own)
        entry = first.entry
        values, where = np.zeros(entry.size, own.dtype), np.zeros(entry.size, bool)
        positions = np.arange(entry.size).reshape(entry.shape)
        for (view, part), keep in zip(parts, keeps, strict=True):
            targets = arrange(positions, view.layout).reshape(part.shape)
            values[targets] = part
            where[targets] = True if keep is None else keep
        return cls(values.reshape(entry.shape), None if where.all() else where.reshape(entry.shape))


def can_be_fed(pair: Pair) -> bool:
    """Values cannot be put back into codes and scales."""
    return pair.is_measurable and pair.reference.size > 0 and not pair.candidate.entry.packing


def plain_values(values: Array) -> Array:
    """In a type that every framework takes from NumPy, and that loses nothing."""
    is_narrow_float = values.dtype.name.startswith(("float", "bfloat")) and values.itemsize < 4
    return values.astype(np.float32) if is_narrow_float else np.array(values)
