"""The values of a whole tensor: a few of them, or all, with a large one kept out of memory.

A tensor that one process held over several devices is read likewise, each device as a rank.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from xxhash import xxh3_128

from tracediff.align.ranks.whole import Positions, Shard, Whole
from tracediff.align.sampling import as_plain_floats
from tracediff.errors import DamagedTraceError
from tracediff.measure.gathering import elements_at
from tracediff.measure.layouts import Shape
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array, HostTensor, as_values
from tracediff.trace.mapped import release_pages, temporary_array
from tracediff.trace.model import Data, Entry, Trace
from tracediff.trace.placement import Placement, Spread

_AT_ONCE = 1 << 18
_LARGEST_IN_MEMORY = 1 << 18

Box = tuple[range, ...]


@dataclass(frozen=True, eq=False)
class Joined:
    """The data of an entry that several ranks hold."""

    whole: Whole

    def bits(self) -> Array:
        return _bits(self.whole)

    def verify(self) -> None:
        for entry in (entry for block in self.whole.blocks for entry in block.replicas):
            assert entry.data is not None
            entry.data.verify()


def with_values_of(entry: Entry, whole: Whole) -> Entry:
    """An entry like this one, with the values of the whole."""
    own, entry = whole.entry, entry.replace(placement=None)
    if whole.is_plain:
        data = Joined(whole) if whole.is_disputed else own.data
        return entry.replace(dtype=own.dtype, shape=own.shape, checksum=own.checksum, data=data)
    digest = xxh3_128(repr(whole.content).encode())
    for places in (places for block in whole.blocks for places in block.positions):
        digest.update(repr(places).encode() if isinstance(places, range) else places.tobytes())
    checksum, data = digest.hexdigest(), Joined(whole)
    return entry.replace(dtype=own.dtype, shape=whole.shape, checksum=checksum, data=data)


def whole_of(entry: Entry) -> Whole | None:
    """None for a tensor of one rank, or whose replicas are all the same."""
    return entry.data.whole if isinstance(entry.data, Joined) else None


def values_at(whole: Whole, flat: Array, read: Callable[[Entry], Array]) -> Array:
    """Some elements, by their places in C order, as finite floats."""
    if whole.is_plain:
        return as_plain_floats(elements_at(read(whole.entry), flat))
    wanted = np.unravel_index(flat, whole.shape) if whole.shape else ()
    total = np.zeros(len(flat))
    for block in (block for block in whole.blocks if block.entry.size):
        inside, own = np.ones(len(flat), bool), []
        for places, index in zip(block.positions, wanted, strict=True):
            own.append(_count_before(places, index))
            inside &= _count_before(places, index + 1) > own[-1]
        source = read(block.entry)
        total[inside] += as_plain_floats(np.asarray(source[tuple(index[inside] for index in own)]))
        release_pages(source)
    return total / whole.divisor


def region_of(whole: Whole, block: Shard) -> Array:
    """True where the block lies."""
    region = _room(whole.shape, np.dtype(bool))
    for box in _boxes(whole.shape):
        region[_slices(box)][_overlap(block, box)[1]] = True
        release_pages(region)
    return region


@lru_cache(maxsize=16)
def _bits(whole: Whole) -> Array:
    assert whole.entry.data is not None
    if whole.is_plain:
        return whole.entry.data.bits()
    dtype = View(whole.entry).elements().dtype
    is_copied = not whole.is_sum and whole.divisor == 1
    result = _room(whole.shape, dtype)
    for box in _boxes(whole.shape):
        wide = np.complex128 if dtype.kind == "c" else np.float64
        values = np.zeros(tuple(map(len, box)), dtype if is_copied else wide)
        with np.errstate(all="ignore"):
            for block in whole.blocks:
                _put(block, box, values, add=not is_copied)
            result[_slices(box)] = values if is_copied else values / whole.divisor
        release_pages(result)
    result.flags.writeable = False
    return HostTensor.of(result).bits


def _put(block: Shard, box: Box, values: Array, *, add: bool) -> None:
    own, there = _overlap(block, box)
    if all(part.stop > part.start for part in own):
        assert block.entry.data is not None
        source = as_values(block.entry.data.bits(), block.entry.dtype)
        values[there] = values[there] + source[own].astype(values.dtype) if add else source[own]
        release_pages(source)


def _overlap(block: Shard, box: Box) -> tuple[tuple[slice, ...], tuple[Any, ...]]:
    """The index of what the two have in common, in the block and in the box."""
    own = tuple(
        slice(*map(int, _count_before(places, np.array([span.start, span.stop]))))
        for places, span in zip(block.positions, box, strict=True)
    )
    common = [places[part] for places, part in zip(block.positions, own, strict=True)]
    starts = [span.start for span in box]
    if all(isinstance(places, range) for places in common):
        firsts = (p[0] - start if len(p) else 0 for p, start in zip(common, starts, strict=True))
        return own, tuple(slice(n, n + len(p)) for n, p in zip(firsts, common, strict=True))
    return own, np.ix_(*(np.asarray(p, np.int64) - n for p, n in zip(common, starts, strict=True)))


def _count_before(places: Positions, index: Array) -> Array:
    if isinstance(places, range):
        count: Array = np.minimum(np.maximum(index - places.start, 0), len(places))
        return count
    return np.searchsorted(places, index)


def _boxes(shape: Shape) -> Iterator[Box]:
    """Boxes of bounded size that cover a tensor, in C order."""
    if math.prod(shape) <= _AT_ONCE:
        yield tuple(map(range, shape))
        return
    step = max(_AT_ONCE // math.prod(shape[1:]), 1)
    for first in range(0, shape[0], step):
        rows = range(first, min(first + step, shape[0]))
        yield from ((rows, *rest) for rest in _boxes(shape[1:]))


def _slices(box: Sequence[range]) -> tuple[Any, ...]:
    return (*(slice(span.start, span.stop) for span in box), ...)


def _room(shape: Shape, dtype: np.dtype[Any]) -> Array:
    return (np.zeros if math.prod(shape) <= _LARGEST_IN_MEMORY else temporary_array)(shape, dtype)


@dataclass(frozen=True, eq=False)
class _DeviceShard:
    """The part of a stored tensor that one device held."""

    stored: Data
    index: tuple[Any, ...]

    def bits(self) -> Array:
        bits: Array = self.stored.bits()[self.index]
        return bits

    def verify(self) -> None:
        self.stored.verify()


def blocks_of(entry: Entry) -> Whole | None:
    """Which rank or device holds what of a tensor. None if that is one, or all alike."""
    return whole_of(entry) or _on_devices(entry)


def unstacked(trace: Trace) -> Trace:
    """Replicas that differed were stored as a stack of wholes, and become replicas again."""
    stacked = [e for e in trace if (spread := _spread(e)) and spread.shape != e.shape]
    wholes = {}
    for entry in stacked:
        if (whole := _on_devices(entry)) is None:
            raise DamagedTraceError(trace.path, f"the shards of {entry.name!r} do not make a whole")
        wholes[entry] = with_values_of(entry, whole)
    return replace(trace, entries=[wholes.get(e, e) for e in trace]) if wholes else trace


def _spread(entry: Entry) -> Spread | None:
    is_spread = entry.placement is not None and "devices" in entry.placement and not entry.absent
    return Spread.of(entry.placement or {}, entry.shape) if is_spread else None


def _on_devices(entry: Entry) -> Whole | None:
    if (spread := _spread(entry)) is None or entry.data is None:
        return None
    shards = []
    for share in spread.devices:
        box = (slice(n, n + size) for n, size in zip(share.offset, share.shape, strict=True))
        index = (*[share.version] * (spread.shape != entry.shape), *box, ...)
        own = entry.replace(shape=share.shape, data=_DeviceShard(entry.data, index), placement=None)
        own = own.replace(checksum=f"{entry.checksum}{index}")
        shards += [(own.replace(rank=n), Placement(spread.shape, share.offset)) for n in share.ids]
    return Whole.declared(shards) if shards else None
