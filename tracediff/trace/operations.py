"""The operations behind a trace's tensors, stored in blocks that are read only when asked for."""

import json
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from tracediff.errors import DamagedTraceError
from tracediff.trace.dtypes import Array, HostTensor, as_values, dtype_named
from tracediff.trace.model import Entry, Settings, SourceLine, Trace
from tracediff.trace.operation_names import CALL, GIVEN

Shape = tuple[int, ...]

LARGEST_WHOLE = 8192
_FILL = -5000
DRAW = "draw"
"""The scalar that marks a random operation: a digest of the generators' state, if that is known."""


@lru_cache(maxsize=1024)
def sample_index(shape: Shape) -> tuple[slice, ...]:
    """Every few places along the long axes, so that a transposed tensor has a transposed sample."""
    most = max(shape, default=0)
    while math.prod(min(size, most) for size in shape) > LARGEST_WHOLE and most > 1:
        most = min(most * 3 // 4, LARGEST_WHOLE)
    # An even stride would miss one half of each interleaved pair.
    strides = (-(-size // most) | 1 if size > most else 1 for size in shape)
    return tuple(slice((n - 1) % s, None, s) for n, s in zip(shape, strides, strict=True))


@dataclass(frozen=True, eq=False, slots=True)
class Operation:
    """One result of one function of a framework. `docs/format.md` describes every field."""

    id: int
    name: str
    operands: Sequence[int | None]
    scalars: Settings
    lines: Sequence[SourceLine]
    shape: Shape
    dtype: str
    sample: Array | None = field(repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return not dtype_named(self.dtype).is_exact

    @property
    def numbers(self) -> dict[str, float]:
        """Its scalars, less fills and whole numbers, which are mostly axes of one layout."""
        scalars = self.scalars.items()
        return {key: x for key, x in scalars if isinstance(x, float) and x > _FILL}

    def finite_sample(self) -> Array | None:
        """As floats, with zeros for NaNs and for the huge fills that ports choose freely."""
        if self.sample is None:
            return None
        with np.errstate(all="ignore"):
            values = self.sample.real.astype(np.float64)
        return np.where(np.isfinite(values) & (values > _FILL) & (values < 1e30), values, 0.0)

    def gap_to(self, other: "Operation") -> float:
        """The relative distance of two samples. Infinite if they cannot be compared."""
        a, b = self.finite_sample(), other.finite_sample()
        if a is None or b is None or self.shape != other.shape:
            return math.inf
        gap = float(np.linalg.norm(a - b))
        return gap and gap / float(max(np.linalg.norm(a), np.linalg.norm(b)))


class BlockBuilder:
    """Gathers operations into the bytes of one block: a line of JSON, and then their samples."""

    def __init__(self) -> None:
        self._rows: list[list[Any]] = []
        self._samples = bytearray()
        self._offsets: dict[int, int] = {}

    def __len__(self) -> int:
        """About how many bytes it holds."""
        return len(self._samples) + 100 * len(self._rows)

    def add(self, fields: Sequence[Any], sample: HostTensor | None) -> None:
        """`fields` are an Operation's, up to its type, with the ids of its lines."""
        offset = None
        if sample is not None:
            raw = sample.bits.tobytes()
            offset = self._offsets.setdefault(hash(raw), len(self._samples))
            if offset == len(self._samples):
                self._samples += raw
        self._rows.append([*fields, offset])

    def bits(self) -> Array:
        table = json.dumps(self._rows, separators=(",", ":"), allow_nan=False).encode()
        return np.frombuffer(table + b"\n" + self._samples, np.uint8)


class Graph:
    """A trace's operations, each of which names the operations that made its operands."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def maker(self, entry: Entry) -> Operation | None:
        return None if entry.made_by is None else self._operations.get(entry.made_by)

    def operands(self, operation: Operation) -> list[Operation]:
        """Those that were kept."""
        known = self._operations
        return [known[id] for id in operation.operands if id is not None and id in known]

    def readers(self, operation: Operation) -> Sequence[Operation]:
        """The operations that take its value as an operand."""
        return self._readers.get(operation.id, ())

    def first_use(self, weight: Entry) -> int | None:
        """The id of the first operation that reads a weight. None if none does."""
        maker = self.maker(weight)
        return next((x.id for x in self.readers(maker)), None) if maker else None

    def is_drawn(self, weight: Entry) -> bool:
        """Whether random numbers made it, and nothing that came from elsewhere."""
        if (maker := self.maker(weight)) is None:
            return False
        draws = {x.id for x in self.behind(maker, ()) if DRAW in x.scalars}
        return bool(draws) and all(x.name not in (GIVEN, CALL) for x in self.behind(maker, draws))

    def is_cut(self, operation: Operation) -> bool:
        return len(self.operands(operation)) < len(operation.operands)

    def behind(
        self, start: Operation, stops: Container[int | None], most: int = 2000
    ) -> list[Operation]:
        """`start` and the nearest that it was computed from, up to and with `stops`, in order."""
        found, seen = [start], {start}
        for operation in found:
            if operation.id not in stops and len(found) < most:
                fresh = [x for x in dict.fromkeys(self.operands(operation)) if x not in seen]
                found += fresh
                seen.update(fresh)
        return sorted(found, key=lambda operation: operation.id)

    def __iter__(self) -> Iterator[Operation]:
        return iter(self._operations.values())

    @cached_property
    def _operations(self) -> Mapping[int, Operation]:
        try:
            return {x.id: x for block in self._trace.operation_blocks for x in self._read(block)}
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            raise DamagedTraceError(self._trace.path, "its operations are malformed") from None

    @cached_property
    def _readers(self) -> Mapping[int | None, Sequence[Operation]]:
        found: dict[int | None, list[Operation]] = {}
        for operation in self:
            for id in set(operation.operands):
                found.setdefault(id, []).append(operation)
        return found

    def _read(self, block: Entry) -> Iterator[Operation]:
        assert block.data is not None
        bits = block.data.bits()
        start = int(np.argmax(bits == ord("\n"))) + 1
        for id, name, operands, scalars, lines, shape, dtype, offset in json.loads(
            bits[:start].tobytes()
        ):
            if not all(x is None or 0 <= x < int(id) for x in operands):
                raise ValueError("an operand comes after its operation")
            shape, sample = tuple(map(int, shape)), None
            if offset is not None:
                kept = np.broadcast_to(False, shape)[sample_index(shape)].shape
                stored = np.frombuffer(
                    bits, str(dtype_named(dtype).stored_as), math.prod(kept), start + offset
                )
                sample = as_values(stored.reshape(kept), dtype)
            places = [self._trace.lines[line] for line in lines]
            yield Operation(
                int(id), str(name), operands, dict(scalars), places, shape, str(dtype), sample
            )
