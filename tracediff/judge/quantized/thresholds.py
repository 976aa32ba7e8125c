"""Whether two quantisations differ only where rounding tipped a value over a threshold."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tracediff.judge.model import Ruling
from tracediff.judge.quantized.pair import Index, QuantizedPair
from tracediff.judge.quantized.ties import Ties, direction, levels_of, steps_between
from tracediff.judge.rounding.precision import FLOAT32_EPS, stored_eps
from tracediff.measure.floats import LARGEST_READ
from tracediff.trace.dtypes import Array, dtype_named
from tracediff.trace.quantized.parts import PartName

_ARITHMETIC = 4 * FLOAT32_EPS
_TIED = 0.04
"""The share of codes or scales that may sit on a threshold, where the input has few bits."""
_TIED_ONE_WAY = 0.003
"""The share that the rounding of one global scale was seen to tip, all in one direction."""
_FEWEST_FOR_A_DIRECTION = 8
_LARGEST_ELEMENT = 8
"""A block's largest element may have this many times the typical error."""


@dataclass(frozen=True)
class Thresholds:
    quantized: QuantizedPair
    source: Ruling | None
    """What was quantised, if that was recorded."""
    noise: float
    """Its relative error."""

    def explain(self, name: PartName) -> bool:
        if name is PartName.GLOBAL_SCALE:
            return math.isclose(*self.quantized.global_scales, rel_tol=self._wobble(FLOAT32_EPS))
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

    def _wobble(self, eps: float) -> float:
        """How far a number may move that is worked out from a block's extremes."""
        rounding = stored_eps(self.source.pair) if self.source else 0.0
        return 2 * max(eps, rounding) + _ARITHMETIC + _LARGEST_ELEMENT * self.noise

    @cached_property
    def _scale_eps(self) -> float:
        """Scales may be kept in a wider type than they were worked out in."""
        types = [packed.packing.scales for packed in self.quantized.packed]
        for scales in self.quantized.scales:
            is_narrow = not (scales.astype(np.float32).view(np.uint32) & 0xFFFF).any()
            types += ["bfloat16"] * (is_narrow and np.unique(scales).size > 1)
        return max(dtype_named(name).eps for name in types)

    @property
    def _has_coarse_scales(self) -> bool:
        return self.quantized.packing.format.scale is not None

    def _scales_are_tipped(self, where: Index) -> bool:
        quantized = self.quantized
        ours, theirs = (np.abs(side[where]) for side in quantized.scales)
        with np.errstate(all="ignore"):
            gaps = np.abs(ours - theirs) / np.maximum(ours, theirs)
        if quantized.packing.format.offset == "biases":
            # The scale is fitted so that a code stands for zero, and which code that is can tip.
            is_refitted = gaps > self._wobble(self._scale_eps)
            step = 4 * 2.0**-quantized.packing.format.bits
            return bool((gaps <= step + self._wobble(self._scale_eps)).all()) and self._are_rare(
                int(is_refitted.sum()), step / 4
            )
        if not self._has_coarse_scales:
            return bool((gaps <= self._wobble(self._scale_eps)).all())
        step = min(dtype_named(str(quantized.packing.format.scale)).eps, 0.5)
        return bool((gaps <= step + self._wobble(0)).all()) and self._are_rare(gaps.size, step / 2)

    def _are_rare(self, count: int, step: float) -> bool:
        tipped = _LARGEST_ELEMENT * self.noise / step * self.quantized.scales[0].size
        return count <= _TIED * self.quantized.scales[0].size + math.ceil(tipped)

    def _offsets_are_tipped(self, where: Index) -> bool:
        quantized = self.quantized
        ours, theirs = (side[where] for side in quantized.offsets)
        if quantized.packing.format.offset == "zero_points":
            step = 2.0**-quantized.packing.format.bits
            return bool((np.abs(ours - theirs) <= 1).all()) and self._are_rare(ours.size, step)
        # The bias is whichever extreme is larger, so two that are nearly equal may swap.
        gaps = np.abs(np.abs(ours) - np.abs(theirs))
        return bool((gaps <= self._wobble(self._scale_eps) * np.abs(ours)).all())

    def _codes_are_tipped(self, where: Index) -> bool:
        quantized, ladder = self.quantized, levels_of(self.quantized)
        values = [
            view.read()[where] for view in (quantized.pair.reference, quantized.pair.candidate)
        ]
        # Under a scale that has tipped, all codes change, but each value by at most a step or two.
        largest_step = np.diff(ladder).max() * max(map(abs, quantized.global_scales))
        scales = [np.abs(side[quantized.blocks_at(where)]) for side in quantized.scales]
        slack = _LARGEST_ELEMENT * self.noise * np.abs(values[0])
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
        """With no input to go by: few codes differ, each by one step, and not all the same way."""
        quantized = self.quantized
        is_rescaled = not self._has_coarse_scales and quantized.differing(PartName.SCALES).any()
        moved = self.noise + (self._scale_eps if is_rescaled else 0.0)
        count, is_biased = where[0].size, direction(quantized, where) is not None
        tied = _TIED_ONE_WAY if is_biased and count >= _FEWEST_FOR_A_DIRECTION else _TIED
        share = tied + moved * 2.0**quantized.packing.format.bits
        are_adjacent = bool((np.abs(steps_between(quantized, where)) <= 1).all())
        return are_adjacent and count <= math.ceil(share * quantized.changed.size)

    def _is_steady(self, blocks: Index) -> Array:
        """Whether these blocks have the same scale and offset on both sides, but for rounding."""
        allowed = 0.0 if self._has_coarse_scales else 2 * self._scale_eps + _ARITHMETIC
        grids = self.quantized.scales, self.quantized.offsets
        same = [np.isclose(ours[blocks], theirs[blocks], allowed, 0) for ours, theirs in grids]
        return np.asarray(same[0] & same[1])

    def _lie_on_thresholds(self, where: Index, ladder: Array) -> bool:
        """Whether each side's code is the nearest to its own input, or as good as."""
        assert self.source is not None
        quantized, pair = self.quantized, self.source.pair
        # With a scale of the input's own type, the division may have been done in that type too.
        eps = _ARITHMETIC if self._has_coarse_scales else 2 * max(self._scale_eps, stored_eps(pair))
        for side, view in enumerate((pair.reference, pair.candidate)):
            given = quantized.unscaled(view.read()[where].astype(np.float64), where, side)
            given, chosen = given.clip(ladder[0], ladder[-1]), quantized.levels_at(where)[side]
            above = np.searchsorted(ladder, given).clip(1, ladder.size - 1)
            nearest = np.minimum(ladder[above] - given, given - ladder[above - 1])
            reach = 2 * eps * (np.abs(given) if self._has_coarse_scales else np.abs(given) + 1)
            if not (np.abs(chosen - given) <= nearest + reach).all():
                return False
        return True
