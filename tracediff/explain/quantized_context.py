"""What the detectors of quantisers' faults are given, and the first block that differs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracediff.explain.context import FaultContext
from tracediff.judge.model import Ruling
from tracediff.judge.quantized.formats import QuantizedPair, part_name, source_of
from tracediff.trace.dtypes import Array
from tracediff.trace.quantized.decoding import code_values
from tracediff.trace.quantized.parts import PartName

_MOST_SHOWN = 16


@dataclass(frozen=True)
class Block:
    """Elements that share a scale, from both sides."""

    start: tuple[int, ...]
    """The index of the first that is shown."""
    axis: int
    input: list[float] | None
    scales: tuple[float, float]
    codes: tuple[list[float], list[float]]
    """What each code stands for, before any scale."""


@dataclass(frozen=True)
class QuantizedContext:
    quantized: QuantizedPair
    part: PartName
    source: Ruling | None
    differing: Array

    @classmethod
    def of(cls, context: FaultContext) -> "QuantizedContext | None":
        """None unless the fault is in a part of a quantised tensor."""
        if (part := part_name(context.ruling.pair)) is None:
            return None
        rulings = context.judgement.rulings
        place = rulings.index(context.ruling)
        whole = next(ruling.pair for ruling in rulings[place:] if not part_name(ruling.pair))
        quantized = QuantizedPair.of(whole)
        assert quantized is not None
        return cls(
            quantized, part, source_of(whole, reversed(rulings[:place])), quantized.differing(part)
        )

    def first_block(self) -> Block | None:
        quantized, block = self.quantized, self.quantized.packing.block
        if self.part is PartName.GLOBAL_SCALE or not self.differing.any():
            return None
        first = [int(i) for i in np.unravel_index(self.differing.argmax(), self.differing.shape)]
        if self.part is not PartName.CODES:
            first = [index * size for index, size in zip(first, block, strict=True)]
        axis = max(reversed(range(len(block))), key=block.__getitem__)
        width = min(block[axis], _MOST_SHOWN)
        first[axis] -= first[axis] % block[axis] % width
        stop = min(first[axis] + width, (first[axis] // block[axis] + 1) * block[axis])
        shown: Any = (*first[:axis], slice(first[axis], stop), *first[axis + 1 :])
        table = code_values(quantized.packing.format.element)
        ref, cand = (table[side[shown]].tolist() for side in quantized.codes)
        of_block = tuple(index // size for index, size in zip(first, block, strict=True))
        source = self.source
        given = source.pair.reference.read()[shown].astype(float).tolist() if source else None
        scales = float(quantized.scales[0][of_block]), float(quantized.scales[1][of_block])
        return Block(tuple(first), axis, given, scales, (ref, cand))


def swapped_neighbours(values: Array) -> Iterator[Array]:
    """The tensor with the two halves of each byte exchanged, along either of its last axes."""
    for axis in range(values.ndim)[:-3:-1]:
        if not values.shape[axis] % 2:
            yield values.take(np.arange(values.shape[axis]) ^ 1, axis)
