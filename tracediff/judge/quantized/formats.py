"""Quantised tensors: their parts, and the error that their formats imply."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tracediff.align.model import Alignment, Pair
from tracediff.judge import tuning
from tracediff.judge.model import Ruling
from tracediff.judge.noise.allowance import Noise
from tracediff.measure.engine import measure
from tracediff.measure.floats import LARGEST_READ, finite_floats
from tracediff.measure.layouts import Permute, arrange
from tracediff.measure.quantization_error import (
    ImpliedError,
    by_block,
    implied_by_range,
    implied_error,
)
from tracediff.measure.values import stored_format_error
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array
from tracediff.trace.model import QUANTIZES, Call, Settings
from tracediff.trace.quantized.decoding import Packed, code_values
from tracediff.trace.quantized.formats import quantized_bits
from tracediff.trace.quantized.packing import Packing
from tracediff.trace.quantized.parts import Part, PartName, part_of

Index = tuple[Array, ...]
Both = tuple[Array, Array]


def is_quantized(pair: Pair) -> bool:
    """Whether either side is stored in a quantised format."""
    return any(quantized_bits(entry.dtype) for entry in pair.entries)


def part_name(pair: Pair) -> PartName | None:
    """Which part of two quantised tensors a pair is of. None for a pair of whole tensors."""
    data = pair.reference.entry.data
    return data.name if isinstance(data, Part) else None


@dataclass(frozen=True, eq=False)
class QuantizedPair:
    """Two tensors in one quantised format, in the reference's layout, and where they differ."""

    pair: Pair
    packed: tuple[Packed, Packed]

    @classmethod
    def of(cls, pair: Pair) -> "QuantizedPair | None":
        """The pair as two packed tensors, or None unless their formats and block shapes match."""
        ref, cand = (entry.data for entry in pair.entries)
        if not (isinstance(ref, Packed) and isinstance(cand, Packed) and pair.is_measurable):
            return None
        layout = pair.candidate.layout
        if pair.reference.layout or not all(isinstance(step, Permute) for step in layout):
            return None
        block = arrange(np.broadcast_to(False, cand.packing.block), layout).shape
        is_alike = (ref.packing.format, ref.packing.block) == (cand.packing.format, block)
        return cls(pair, (ref, cand)) if is_alike else None

    @property
    def packing(self) -> Packing:
        return self.packed[0].packing

    def parts(self) -> Iterator[Pair]:
        """The pairs of its scales, offsets and codes, in the order of cause."""
        form = self.packing.format
        if form.name == "nvfp4" or self.global_scales != (1, 1):
            yield self.part(PartName.GLOBAL_SCALE)
        yield self.part(PartName.SCALES)
        if any(packed.packing.offsets for packed in self.packed):
            yield self.part(PartName.OFFSETS)
        yield self.part(PartName.CODES)

    def part(self, name: PartName) -> Pair:
        ref, cand = (part_of(entry, name) for entry in self.pair.entries)
        layout = () if name is PartName.GLOBAL_SCALE else self.pair.candidate.layout
        return Pair(View(ref), View(cand, layout), self.pair.evidence, basis=(self.pair,))

    @cached_property
    def global_scales(self) -> tuple[float, float]:
        return self.packed[0].global_scale(), self.packed[1].global_scale()

    @cached_property
    def scales(self) -> Both:
        return self._floats(PartName.SCALES)

    @cached_property
    def offsets(self) -> Both:
        return self._floats(PartName.OFFSETS)

    @cached_property
    def codes(self) -> Both:
        part = self.part(PartName.CODES)
        return part.reference.read(), part.candidate.read()

    @cached_property
    def changed(self) -> Array:
        """Where the decoded values differ, padding aside."""
        changed: Array = self.pair.reference.read() != self.pair.candidate.read()
        return changed if self.pair.keep is None else changed & self.pair.keep

    @cached_property
    def changed_blocks(self) -> Array:
        return by_block(np.logical_or, self.changed, self.packing.block)

    def differing(self, name: PartName) -> Array:
        """Where a part differs in a way that changes some value."""
        if name is PartName.GLOBAL_SCALE:
            return np.array(self.global_scales[0] != self.global_scales[1] and self.changed.any())
        if name is PartName.CODES:
            return np.asarray((self.codes[0] != self.codes[1]) & self.changed)
        ref, cand = self.scales if name is PartName.SCALES else self.offsets
        return np.asarray((ref != cand) & self.changed_blocks)

    def blocks_at(self, index: Index) -> Index:
        return tuple(i // step for i, step in zip(index, self.packing.block, strict=True))

    def levels_at(self, index: Index) -> Both:
        """What the codes stand for, before any scale."""
        table = code_values(self.packing.format.element).astype(np.float64)
        return table[self.codes[0][index]], table[self.codes[1][index]]

    def unscaled(self, values: Array, index: Index, side: int = 0) -> Array:
        """Values in the units of one side's codes: what its quantiser had to round."""
        blocks = self.blocks_at(index)
        scale, offset = (
            self.scales[side][blocks] * self.global_scales[side],
            self.offsets[side][blocks],
        )
        with np.errstate(all="ignore"):
            is_biased = self.packing.format.offset == "biases"
            return np.asarray((values - offset) / scale if is_biased else values / scale + offset)

    def _floats(self, name: PartName) -> Both:
        part = self.part(name)
        with np.errstate(invalid="ignore"):
            return part.reference.read().astype(np.float64), part.candidate.read().astype(
                np.float64
            )


def source_of(pair: Pair, earlier: Iterable[Ruling]) -> Ruling | None:
    """The float tensor that a pair is the quantised form of. `earlier` is latest first."""
    alike = [
        ruling
        for ruling in earlier
        if ruling.status.agrees
        and ruling.pair.is_measurable
        and not ruling.pair.is_sampled
        and ruling.pair.reference.shape == pair.reference.shape
        and not (ruling.pair.reference.dtype.is_exact or is_quantized(ruling.pair))
    ]
    limit = (allowed_by_format(pair) * 2).typical
    fits = (
        ruling
        for ruling in alike[: tuning.MOST_SOURCES_TRIED]
        if measure(ruling.pair.reference, pair.reference).typical_row <= limit
    )
    return next(fits, None)


def allowed_by_format(pair: Pair) -> Noise:
    """The error that the formats of a pair's two sides may leave in its decoded values."""
    errors = implied_errors(pair)
    typical, worst = (
        float(np.linalg.norm([getattr(e, key) for e in errors])) for key in ("typical", "worst")
    )
    return Noise(typical, worst, typical) * tuning.FORMAT_GAIN


def implied_errors(pair: Pair) -> list[ImpliedError]:
    """For each quantised side, the error that its format and scales imply."""
    implied = (implied_error(view.entry, by_column=_is_transposed(view)) for view in pair.views)
    stored = filter(None, map(stored_format_error, pair.entries))
    return [*filter(None, implied), *(ImpliedError(*errors) for errors in stored)]


def _is_transposed(view: View) -> bool:
    return len(view.entry.shape) == 2 and Permute((1, 0)) in view.layout


def quantizing_calls(alignment: Alignment) -> dict[Call, Settings]:
    """For each of the reference's calls in which either side quantises, the format."""
    found = {}
    for side, trace in enumerate(alignment.traces):
        paired = {calls[side]: calls[0] for calls in (pair[:2] for pair in alignment.calls)}
        for call in (call for call in trace.calls.values() if QUANTIZES + "bits" in call.settings):
            if own := next((paired[c] for c in trace.lineage(call.id) if c in paired), None):
                found[own] = call.settings
    return found


def cost_of_quantizing(settings: Settings, in_hand: Iterable[Ruling]) -> Noise:
    """The error that a call adds by quantising: the most for any of its last tensors."""
    bits, block, eps = (settings.get(QUANTIZES + key) for key in ("bits", "block", "eps"))
    if isinstance(eps, float):
        return Noise.even(tuning.FLOAT_FORMAT_SHARE * eps)
    cost = Noise()
    floats = [
        View(entry)
        for ruling in in_hand
        if ruling.status.agrees and not ruling.pair.reference.dtype.is_exact
        for entry in [entry for entry in ruling.pair.entries if not View(entry).is_sampled][:1]
        if entry.shape and not entry.cached
    ]
    for view in floats[-tuning.MOST_QUANTIZED_OPERANDS :]:
        if view.size and isinstance(bits, int) and bits > 1:
            rows = view.elements().reshape(-1, view.shape[-1])
            values = finite_floats(np.asarray(rows[:: math.ceil(view.size / LARGEST_READ)]))
            width = min(block, view.shape[-1]) if isinstance(block, int) and block > 0 else None
            shape = values.shape if block == 0 else (1, width or view.shape[-1])
            error = implied_by_range(values, shape, bits, holds_zero=True)
            cost |= Noise(error.typical, error.worst, error.typical)
    return cost
