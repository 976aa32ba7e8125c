"""A quantised tensor as one run of bytes: global scale, scales, offsets, then codes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tracediff.errors import TracediffError
from tracediff.trace.dtypes import Array, HostTensor, as_values, dtype_named
from tracediff.trace.quantized.formats import FORMATS, Format

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Packing:
    format: Format
    shape: Shape
    block: Shape
    """The extent, along each axis, of the elements that share a scale."""
    scales: str
    offsets: str | None = None
    """The types of the two."""

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> "Packing":
        """Raises ValueError, KeyError or TypeError for a record that describes no tensor."""
        if record["format"] not in FORMATS:
            raise TracediffError(
                f"a tensor has the quantised format {record['format']!r}, which this version does "
                "not know. Upgrade tracediff."
            )
        shape, block = tuple(record["shape"]), tuple(record["block"])
        packing = cls(
            FORMATS[record["format"]], shape, block, record["scales"], record.get("offsets")
        )
        are_sizes = all(type(size) is int and size > 0 for size in shape + block)
        types = filter(None, (packing.scales, packing.offsets))
        are_numbers = all(dtype_named(name).kind in ("float", "integer") for name in types)
        if not (are_sizes and are_numbers and 0 < len(shape) == len(block) <= 32):
            raise ValueError("a quantised tensor has an impossible packing")
        return packing

    def as_record(self) -> dict[str, Any]:
        record = {"format": self.format.name, "shape": self.shape, "block": self.block}
        return (
            record | {"scales": self.scales} | ({"offsets": self.offsets} if self.offsets else {})
        )

    @cached_property
    def grid(self) -> Shape:
        """The shape of the scales. The last block along an axis may be cut short."""
        return tuple(-(-size // step) for size, step in zip(self.shape, self.block, strict=True))

    @property
    def byte_count(self) -> int:
        return self._starts[-1] + -(-math.prod(self.shape) * self.format.stored_bits // 8)

    def joined(self, global_scale: float, grids: list[Array], codes: Array) -> HostTensor:
        """`grids` are the bits of the scales and any offsets; `codes` is a stream of bytes."""
        parts = (np.array([global_scale], np.float32), *grids, codes)
        raw = np.concatenate([np.ascontiguousarray(x).reshape(-1).view(np.uint8) for x in parts])
        return HostTensor(raw, "uint8", self.as_record())

    def global_scale_in(self, raw: Array) -> float:
        return float(np.array(raw[: self._starts[0]]).view(np.float32)[0])

    def scales_in(self, raw: Array) -> Array:
        return self._grid_in(raw, 0, self.scales)

    def offsets_in(self, raw: Array) -> Array:
        if self.offsets is None:
            return np.broadcast_to(np.int8(0), self.grid)
        return self._grid_in(raw, 1, self.offsets)

    def stream_in(self, raw: Array) -> Array:
        return raw[self._starts[-1] :]

    def _grid_in(self, raw: Array, part: int, dtype: str) -> Array:
        bits = np.array(raw[self._starts[part] : self._starts[part + 1]])
        return as_values(bits.view(str(dtype_named(dtype).stored_as)), dtype).reshape(self.grid)

    @cached_property
    def _starts(self) -> list[int]:
        """Where the scales, the offsets and the codes begin."""
        starts = [np.dtype(np.float32).itemsize]
        for dtype in (self.scales, self.offsets):
            item_size = np.dtype(dtype_named(dtype).stored_as).itemsize if dtype else 0
            starts.append(starts[-1] + item_size * math.prod(self.grid))
        return starts
