"""Whether two quantisations differ only where rounding tipped a value over a threshold."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np

from tracediff.align.model import Pair
from tracediff.judge import margins, tuning
from tracediff.judge.model import Ruling
from tracediff.judge.noise.precision import FLOAT32_EPS, stored_eps
from tracediff.judge.quantized.formats import Index, QuantizedPair
from tracediff.measure.floats import LARGEST_READ
from tracediff.trace.dtypes import Array, dtype_named
from tracediff.trace.quantized.decoding import code_values
from tracediff.trace.quantized.parts import PartName


class Direction(Enum):
    """A way in which a quantiser may round: away from zero, towards it, up or down."""

    OUTWARDS = auto()
    INWARDS = auto()
    UP = auto()
    DOWN = auto()


@dataclass(frozen=True)
class Thresholds:
    """Tests whether the parts of two quantisations differ only at near ties."""

    quantized: QuantizedPair
    source: Ruling | None
    """What was quantised, if that was recorded."""
    noise: float
    """Its relative error."""

    def is_tipped(self, name: PartName) -> bool:
        """Whether rounding accounts for all that differs in one part."""
        if name is PartName.GLOBAL_SCALE:
            return math.isclose(*self.quantized.global_scales, rel_tol=self._slack(FLOAT32_EPS))
        differing = self.quantized.differing(name)
        if np.count_nonzero(differing) > LARGEST_READ:
            return False
        where = np.nonzero(differing)
        if name is PartName.CODES:
            return self._codes_are_tipped(where)
        return (
            self._offsets_are_tipped(where)
            if name is PartName.OFFSETS
            else self._scales_are_tipped(where)
        )

    @property
    def _extreme_error(self) -> float:
        """The relative error of a block's largest element, on the two sides together."""
        return 2 * float(margins.peak_error(self.noise))

    def _slack(self, eps: float) -> float:
        """How far a number may move that is worked out from a block's extremes."""
        rounding = stored_eps(self.source.pair) if self.source else 0.0
        return 2 * max(eps, rounding) + _arithmetic() + self._extreme_error

    @cached_property
    def _scale_eps(self) -> float:
        """The precision of the scales, which may be kept in a wider type than they came from."""
        types = [packed.packing.scales for packed in self.quantized.packed]
        for scales in self.quantized.scales:
            is_narrow = not scales.astype(np.float32).view(np.uint32).astype(np.uint16).any()
            types += ["bfloat16"] * (is_narrow and np.unique(scales).size > 1)
        return max(dtype_named(name).eps for name in types)

    @property
    def _has_coarse_scales(self) -> bool:
        return self.quantized.packing.format.scale is not None

    def _scales_are_tipped(self, where: Index) -> bool:
        quantized = self.quantized
        ref, cand = (np.abs(side[where]) for side in quantized.scales)
        with np.errstate(all="ignore"):
            gaps = np.abs(ref - cand) / np.maximum(ref, cand)
        if quantized.packing.format.offset == "biases":
            # The scale is fitted so that a code stands for zero, and which code that is can tip.
            is_refitted = gaps > self._slack(self._scale_eps)
            step = 2.0**-quantized.packing.format.bits
            most = tuning.REFITTED_SCALE_STEPS * step + self._slack(self._scale_eps)
            return bool((gaps <= most).all()) and self._are_rare(int(is_refitted.sum()), step)
        if not self._has_coarse_scales:
            return bool((gaps <= self._slack(self._scale_eps)).all())
        step = min(dtype_named(str(quantized.packing.format.scale)).eps, 1 / 2)
        return bool((gaps <= step + self._slack(0)).all()) and self._are_rare(gaps.size, step / 2)

    def _are_rare(self, count: int, step: float) -> bool:
        """Whether no more blocks differ than would have a near tie, with steps of this size."""
        blocks = self.quantized.scales[0].size
        tipped = margins.tip_chance(margins.peak_error(self.noise), step) * blocks
        return bool(count <= tuning.EXACT_TIE_SHARE * blocks + math.ceil(tipped))

    def _offsets_are_tipped(self, where: Index) -> bool:
        quantized = self.quantized
        ref, cand = (side[where] for side in quantized.offsets)
        if quantized.packing.format.offset == "zero_points":
            step = 2.0**-quantized.packing.format.bits
            return bool((np.abs(ref - cand) <= 1).all()) and self._are_rare(ref.size, step)
        # The bias is whichever extreme is larger, so two that are nearly equal may swap.
        gaps = np.abs(np.abs(ref) - np.abs(cand))
        return bool((gaps <= self._slack(self._scale_eps) * np.abs(ref)).all())

    def _codes_are_tipped(self, where: Index) -> bool:
        quantized, ladder = self.quantized, levels_of(self.quantized)
        values = [
            view.read()[where] for view in (quantized.pair.reference, quantized.pair.candidate)
        ]
        # Under a scale that has tipped, all codes change, but each value by at most a step or two.
        largest_step = np.diff(ladder).max() * max(map(abs, quantized.global_scales))
        scales = [np.abs(side[quantized.blocks_at(where)]) for side in quantized.scales]
        slack = self._extreme_error * np.abs(values[0])
        if not (
            np.abs(values[0] - values[1]) <= 2 * largest_step * np.maximum(*scales) + slack
        ).all():
            return False
        is_steady = self._is_steady(quantized.blocks_at(where))
        where = tuple(index[is_steady] for index in where)
        if self.source is not None:
            ties = Ties.of(quantized, self.source.pair)
            return self._lie_on_thresholds(where, ladder) and not (
                ties and ties.are_broken_differently
            )
        return self._look_like_ties(where)

    def _look_like_ties(self, where: Index) -> bool:
        """With no input to go by: whether few codes differ, each by a step, and not all one way."""
        quantized = self.quantized
        is_rescaled = not self._has_coarse_scales and quantized.differing(PartName.SCALES).any()
        moved = self.noise + (self._scale_eps if is_rescaled else 0.0)
        count = where[0].size
        is_one_way = direction(quantized, where) and count >= tuning.LEAST_FOR_PATTERN
        tied = tuning.ONE_WAY_TIE_SHARE if is_one_way else tuning.EXACT_TIE_SHARE
        # The levels span twice a block's largest value.
        share = tied + margins.tip_chance(moved, 2 / 2**quantized.packing.format.bits)
        are_adjacent = bool((np.abs(steps_between(quantized, where)) <= 1).all())
        return are_adjacent and count <= math.ceil(share * quantized.changed.size)

    def _is_steady(self, blocks: Index) -> Array:
        """Whether these blocks have the same scale and offset on both sides, but for rounding."""
        allowed = 0.0 if self._has_coarse_scales else 2 * self._scale_eps + _arithmetic()
        grids = self.quantized.scales, self.quantized.offsets
        same = [np.isclose(ref[blocks], cand[blocks], allowed, 0) for ref, cand in grids]
        return np.asarray(same[0] & same[1])

    def _lie_on_thresholds(self, where: Index, ladder: Array) -> bool:
        """Whether each side's code is the nearest to its own input, or as good as."""
        assert self.source is not None
        quantized, pair = self.quantized, self.source.pair
        # With a scale of the input's own type, the division may have been done in that type too.
        eps = (
            _arithmetic() if self._has_coarse_scales else 2 * max(self._scale_eps, stored_eps(pair))
        )
        for side, view in enumerate((pair.reference, pair.candidate)):
            given = quantized.unscaled(view.read()[where].astype(np.float64), where, side)
            given, chosen = given.clip(ladder[0], ladder[-1]), quantized.levels_at(where)[side]
            above = np.searchsorted(ladder, given).clip(1, ladder.size - 1)
            nearest = np.minimum(ladder[above] - given, given - ladder[above - 1])
            error = eps * (np.abs(given) if self._has_coarse_scales else np.abs(given) + 1)
            if not margins.is_near_tie(np.abs(chosen - given) - nearest, error).all():
                return False
        return True


def _arithmetic() -> float:
    """The error of a quantiser's own few operations in float32."""
    return tuning.ARITHMETIC_ROUNDING * FLOAT32_EPS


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
        ref, cand = (
            view.read().astype(np.float64) for view in (source.reference, source.candidate)
        )
        given = quantized.unscaled(ref, index)
        ladder = levels_of(quantized)
        is_tie = np.isin(given, (ladder[1:] + ladder[:-1]) / 2)
        where = np.nonzero(is_tie & (given == quantized.unscaled(cand, index, side=1)))
        scales = quantized.scales[0][quantized.blocks_at(where)] * quantized.global_scales[0]
        is_forced = (np.abs(np.frexp(scales)[0]) == 1 / 2) & (
            quantized.packing.format.offset != "biases"
        )
        return cls(given[where], quantized.levels_at(where), is_forced)

    @property
    def are_broken_differently(self) -> bool:
        """Whether the sides break ties by other rules. Rounding would tip only some, each way."""
        differing = self.chosen[0] != self.chosen[1]
        if (differing & self.is_forced).any():
            return True
        return int(differing.sum()) >= tuning.LEAST_TIES_FOR_RULE and any(map(self.rule, (0, 1)))

    def rule(self, side: int) -> Direction | None:
        """The direction in which a side rounds every tie, if there is one."""
        chosen, given = self.chosen[side], self.given
        directions = {
            Direction.OUTWARDS: np.abs(chosen) > np.abs(given),
            Direction.INWARDS: np.abs(chosen) < np.abs(given),
            Direction.UP: chosen > given,
            Direction.DOWN: chosen < given,
        }
        return next((name for name, holds in directions.items() if holds.all()), None)


def levels_of(quantized: QuantizedPair) -> Array:
    """Every value that a code can stand for, in order."""
    table = code_values(quantized.packing.format.element).astype(np.float64)
    return np.unique(table[np.isfinite(table)])


def steps_between(quantized: QuantizedPair, where: Index) -> Array:
    """How many levels above the reference's codes the candidate's lie."""
    ref, cand = (np.searchsorted(levels_of(quantized), side) for side in quantized.levels_at(where))
    return np.asarray(cand - ref)


def direction(quantized: QuantizedPair, where: Index) -> Direction | None:
    """Which way the candidate's codes lie, if nearly all are one step off in the same one."""
    (ref, cand), steps = quantized.levels_at(where), steps_between(quantized, where)
    outward = np.abs(cand) > np.abs(ref)
    ways = {
        Direction.OUTWARDS: outward,
        Direction.INWARDS: ~outward,
        Direction.UP: steps > 0,
        Direction.DOWN: steps < 0,
    }
    most = tuning.LEAST_ONE_WAY_SHARE * steps.size
    counts = {way: np.count_nonzero(holds & (np.abs(steps) == 1)) for way, holds in ways.items()}
    return next((way for way, count in counts.items() if count > most), None)
