"""What a sketch keeps of one tensor in place of its elements, and how that is stored.

`docs/format.md` describes the bytes.
"""

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tracediff.errors import DamagedTraceError, TracediffError
from tracediff.trace.chunks import Chunk
from tracediff.trace.dtypes import Array, dtype_named
from tracediff.trace.model import Entry
from tracediff.trace.quantized.decoding import Packed

LARGEST_UNSKETCHED = 512
"""A tensor of so few elements takes no more room than its sketch would."""
SAMPLE_SIZE = 192
MOST_SUMS = 128
_MOST_GROUPS = 16


class SketchedError(TracediffError):
    """Something needs every element of a tensor, and there is only a sketch of it."""


@dataclass(frozen=True)
class Form:
    """How one tensor is sketched. Another that is to be compared with it takes the same form."""

    shape: tuple[int, ...]
    is_wide: bool
    """Whether its figures are stored as float64."""
    mask_shape: tuple[int, ...] | None = None
    has_fills: bool = False

    @classmethod
    def of(cls, dtype: str, shape: tuple[int, ...], fields: Mapping[str, Any]) -> "Form":
        """From a journal's `sketch` field. Raises ValueError if it cannot be this tensor's."""
        mask, has_fills = fields.get("mask"), fields.get("fills", False)
        fits = mask is None or (
            len(mask) == len(shape)
            and all(type(n) is int and n in (1, size) for n, size in zip(mask, shape, strict=True))
        )
        if not (fits and isinstance(has_fills, bool) and math.prod(shape) > LARGEST_UNSKETCHED):
            raise ValueError(f"a sketch does not fit the shape {shape}")
        is_wide = dtype_named(dtype).eps < dtype_named("float32").eps
        return cls(shape, is_wide, mask and tuple(mask), has_fills)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        return self.size // self.shape[-1]

    @property
    def groups(self) -> int:
        return min(self.rows, _MOST_GROUPS)

    @property
    def sums_in_group(self) -> int:
        return MOST_SUMS // self.groups

    @property
    def bounds(self) -> list[int]:
        """Where each group of rows starts among the elements, and then where the last stops."""
        return [n * self.rows // self.groups * self.shape[-1] for n in range(self.groups + 1)]

    @property
    def real(self) -> np.dtype[Any]:
        return np.dtype("<f8" if self.is_wide else "<f4")

    @property
    def byte_count(self) -> int:
        mask = 0 if self.mask_shape is None else -(-math.prod(self.mask_shape) // 8)
        return self.record.itemsize + mask

    @property
    def record(self) -> np.dtype[Any]:
        return np.dtype(
            [
                ("statistics", "<f8", 5),
                ("scale", "<f8"),
                ("tallies", "<u8", 5),
                ("norms", self.real, (self.groups,)),
                ("sums", self.real, (self.groups, self.sums_in_group)),
                ("sample", self.real, (SAMPLE_SIZE,)),
            ]
        )


@dataclass(frozen=True)
class Statistics:
    """Of the elements that are projected."""

    lowest: float
    highest: float
    mean: float
    typical_format_error: float = 0.0
    worst_format_error: float = 0.0
    """For a quantised tensor, the relative errors that its format and scales imply."""


@dataclass(frozen=True)
class Tallies:
    """Of the elements that are not masked."""

    nans: int
    infinities: int
    fills: int
    special_digest: int
    """Of where the NaNs, infinities and fills are."""
    value_digest: int


@dataclass(frozen=True, eq=False)
class Projection:
    """For each group of rows, its norm and some random signed sums, in units of `scale`."""

    scale: float
    tallies: Tallies
    norms: Array
    sums: Array


@dataclass(frozen=True, eq=False)
class SketchFigures:
    statistics: Statistics
    projection: Projection
    sample: Array
    keep: Array | None
    """False at the padded positions, which were not projected. It broadcasts."""

    def to_bytes(self, form: Form) -> bytes:
        projection = self.projection
        figures = astuple(self.statistics), projection.scale, astuple(projection.tallies)
        record = np.array((*figures, projection.norms, projection.sums, self.sample), form.record)
        return record.tobytes() + (b"" if self.keep is None else np.packbits(self.keep).tobytes())

    @classmethod
    def from_bytes(cls, raw: bytes, form: Form) -> "SketchFigures":
        """Raises ValueError for figures that no tensor has."""
        record = np.frombuffer(raw, form.record, count=1)[0]
        norms, sums = (record[key].astype(np.float64) for key in ("norms", "sums"))
        projection = Projection(
            float(record["scale"]), Tallies(*record["tallies"].tolist()), norms, sums
        )
        # No element is beyond twice the scale.
        is_bounded = all((np.abs(figures) <= 4 * form.size).all() for figures in (norms, sums))
        is_finite = np.isfinite(record["statistics"]).all() and 0 < projection.scale < math.inf
        if not (is_bounded and is_finite and norms.min() >= 0):
            raise ValueError("holds impossible figures")
        keep = None
        if form.mask_shape is not None:
            bits = np.frombuffer(raw, np.uint8, offset=form.record.itemsize)
            keep = np.unpackbits(bits, count=math.prod(form.mask_shape)).view(bool)
            keep = keep.reshape(form.mask_shape)
        return cls(Statistics(*record["statistics"].tolist()), projection, record["sample"], keep)


@dataclass(frozen=True, eq=False)
class Sketch:
    """Stands where an entry's bits would."""

    stored: Chunk
    form: Form

    def bits(self) -> Array:
        raise self.refusal()

    def refusal(self) -> SketchedError:
        return SketchedError(
            f"{self.stored.store.name} holds only a sketch of {self.stored.name!r}, and this "
            "needs all its values. Use a trace made without --sketch or --sketch-weights."
        )

    def verify(self) -> None:
        _ = self.summary

    @cached_property
    def summary(self) -> SketchFigures:
        stored = self.stored
        try:
            return SketchFigures.from_bytes(b"".join(stored.blocks()), self.form)
        except ValueError as error:
            problem = f"the sketch of {stored.name!r} ({stored.key}) {error}"
            raise DamagedTraceError(stored.store.name, problem) from None


def sketch_of(entry: Entry) -> Sketch | None:
    return entry.data if isinstance(entry.data, Sketch) else None


def chunk_of(entry: Entry) -> Chunk | None:
    """The stored bits or sketch of an entry. None if it is absent, or lies in a dump."""
    data = entry.data.stored if isinstance(entry.data, Packed | Sketch) else entry.data
    return data if isinstance(data, Chunk) else None
