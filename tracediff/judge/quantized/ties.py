"""How a quantiser rounds a value that lies exactly half way between two codes."""

from dataclasses import dataclass

import numpy as np

from tracediff.align.model import Pair
from tracediff.judge.quantized.pair import Index, QuantizedPair
from tracediff.measure.floats import LARGEST_READ
from tracediff.trace.dtypes import Array
from tracediff.trace.quantized.decoding import code_values

NEARLY_ALL = 0.95
_FEWEST_TO_TELL = 4


@dataclass(frozen=True)
class Ties:
    """The exact ties in a tensor, in the units of its codes."""

    given: Array
    chosen: tuple[Array, Array]
    is_forced: Array
    """Whether the scale is a power of two, so that any arithmetic meets the tie exactly."""

    @classmethod
    def of(cls, quantized: QuantizedPair, source: Pair) -> "Ties | None":
        if source.reference.size > LARGEST_READ:
            return None
        index = tuple(np.indices(source.reference.shape, sparse=True))
        ours, theirs = (
            view.read().astype(np.float64) for view in (source.reference, source.candidate)
        )
        given = quantized.unscaled(ours, index)
        ladder = levels_of(quantized)
        is_tie = np.isin(given, (ladder[1:] + ladder[:-1]) / 2)
        where = np.nonzero(is_tie & (given == quantized.unscaled(theirs, index, side=1)))
        scales = quantized.scales[0][quantized.blocks_at(where)] * quantized.global_scales[0]
        is_forced = (np.abs(np.frexp(scales)[0]) == 0.5) & (
            quantized.packing.format.offset != "biases"
        )
        return cls(given[where], quantized.levels_at(where), is_forced)

    @property
    def are_broken_differently(self) -> bool:
        """Rounding in the scaling tips some ties. A rule moves them all one way."""
        differing = self.chosen[0] != self.chosen[1]
        if (differing & self.is_forced).any():
            return True
        return int(differing.sum()) >= _FEWEST_TO_TELL and any(map(self.rule, (0, 1)))

    def rule(self, side: int) -> str | None:
        """The direction in which a side rounds every tie, if there is one."""
        chosen, given = self.chosen[side], self.given
        directions = {
            "away from zero": np.abs(chosen) > np.abs(given),
            "towards zero": np.abs(chosen) < np.abs(given),
            "upwards": chosen > given,
            "downwards": chosen < given,
        }
        return next((name for name, holds in directions.items() if holds.all()), None)


def levels_of(quantized: QuantizedPair) -> Array:
    """Every value that a code can stand for, in order."""
    table = code_values(quantized.packing.format.element).astype(np.float64)
    return np.unique(table[np.isfinite(table)])


def steps_between(quantized: QuantizedPair, where: Index) -> Array:
    """How many levels above the reference's codes the candidate's lie."""
    ours, theirs = (
        np.searchsorted(levels_of(quantized), side) for side in quantized.levels_at(where)
    )
    return np.asarray(theirs - ours)


def direction(quantized: QuantizedPair, where: Index) -> str | None:
    """Which way the candidate's codes lie, if nearly all are one step off in the same one."""
    (ours, theirs), steps = quantized.levels_at(where), steps_between(quantized, where)
    outward = np.abs(theirs) > np.abs(ours)
    ways = {
        "further from zero": outward,
        "nearer to zero": ~outward,
        "up": steps > 0,
        "down": steps < 0,
    }
    counts = {way: np.count_nonzero(holds & (np.abs(steps) == 1)) for way, holds in ways.items()}
    return next((way for way, count in counts.items() if count > NEARLY_ALL * steps.size), None)
