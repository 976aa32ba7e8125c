"""A whole tensor, described by the ranks' tensors that make it up. No values are held."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np

from tracediff.config.placement_rules import Sharding
from tracediff.grouping import grouped
from tracediff.measure.layouts import Shape
from tracediff.trace.dtypes import Array
from tracediff.trace.model import Entry
from tracediff.trace.placement import Placement

Positions = range | Array
"""Rising places along one axis of the whole."""


@dataclass(frozen=True, eq=False)
class Shard:
    """A part of a whole: its positions along each axis, and the ranks' entries that hold it."""

    positions: tuple[Positions, ...]
    replicas: tuple[Entry, ...]
    """The first one stands for all."""

    @property
    def entry(self) -> Entry:
        return self.replicas[0]

    @cached_property
    def versions(self) -> list[list[Entry]]:
        """The replicas, grouped by their bits."""
        return list(grouped(self.replicas, lambda entry: entry.checksum).values())


@dataclass(frozen=True, eq=False)
class Whole:
    """The sum of its blocks, each in its place, over `divisor`."""

    shape: Shape
    blocks: tuple[Shard, ...]
    divisor: int = 1

    @classmethod
    def of(cls, entry: Entry) -> "Whole":
        return cls(entry.shape, (Shard(tuple(map(range, entry.shape)), (entry,)),))

    @classmethod
    def declared(cls, shards: Sequence[tuple[Entry, Placement]]) -> "Whole | None":
        """None unless the shards are of one whole, and each term has as much as that."""
        first = shards[0][1]
        if any((p.shape, p.divisor) != (first.shape, first.divisor) for _, p in shards):
            return None
        places = grouped(shards, lambda shard: (shard[1].term, shard[1].offset, shard[0].shape))
        for term in grouped(places, lambda place: place[0]).values():
            if sum(math.prod(shape) for *_, shape in term) != math.prod(first.shape):
                return None
        blocks = (
            Shard(
                tuple(range(start, start + n) for start, n in zip(offset, shape, strict=True)),
                tuple(entry for entry, _ in replicas),
            )
            for (_, offset, shape), replicas in places.items()
        )
        return cls(first.shape, tuple(blocks), first.divisor)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def entry(self) -> Entry:
        return self.blocks[0].entry

    @property
    def is_sum(self) -> bool:
        return sum(block.entry.size for block in self.blocks) > self.size

    @property
    def is_plain(self) -> bool:
        """Whether one rank's tensor is the whole."""
        return len(self.blocks) == self.divisor == 1

    @property
    def is_disputed(self) -> bool:
        """Whether some replicas differ in their bits."""
        return any(len(block.versions) > 1 for block in self.blocks)

    @cached_property
    def content(self) -> tuple[object, ...]:
        return self.shape, self.divisor, *(block.entry.checksum for block in self.blocks)

    def versions(self) -> Iterator["Whole"]:
        """The whole with other replicas standing for the rest, so that each has a turn."""
        choices = [block.versions for block in self.blocks]
        for turn in range(max(map(len, choices))):
            rotated = (versions[turn:] + versions[:turn] for versions in choices)
            blocks = (
                replace(block, replicas=tuple(entry for alike in versions for entry in alike))
                for block, versions in zip(self.blocks, rotated, strict=True)
            )
            yield replace(self, blocks=tuple(blocks))


def joined(parts: Sequence[Whole], sharding: Sharding) -> Whole | None:
    """The parts concatenated, summed or merged as replicas, as `sharding` says.

    None if their shapes do not allow it.
    """
    first = parts[0]
    if any(part.divisor != first.divisor for part in parts):
        return None
    if sharding.is_split:
        return _side_by_side(parts, sharding)
    if any(part.shape != first.shape for part in parts):
        return None
    if sharding.is_partial:
        blocks = tuple(block for part in parts for block in part.blocks)
        return Whole(
            first.shape, blocks, first.divisor * (len(parts) if sharding.kind == "mean" else 1)
        )
    if len({tuple(block.entry.shape for block in part.blocks) for part in parts}) > 1:
        return None
    matches = zip(*(part.blocks for part in parts), strict=True)
    merged = (
        replace(alike[0], replicas=tuple(dict.fromkeys(e for b in alike for e in b.replicas)))
        for alike in matches
    )
    return replace(first, blocks=tuple(merged))


def _side_by_side(parts: Sequence[Whole], sharding: Sharding) -> Whole | None:
    shape = parts[0].shape
    if not -len(shape) <= sharding.axis < len(shape):
        return None
    axis = sharding.axis % len(shape)
    before, after = shape[:axis], shape[axis + 1 :]
    for part in parts:
        fits = len(part.shape) == len(shape) and not part.shape[axis] % sharding.sections
        if not fits or (part.shape[:axis], part.shape[axis + 1 :]) != (before, after):
            return None
    widths = [part.shape[axis] // sharding.sections for part in parts]
    section, blocks = sum(widths), []
    for part, width, end in zip(parts, widths, accumulate(widths), strict=True):
        for block in part.blocks:
            moved = _moved(block.positions[axis], end - width, width, section, sharding.sections)
            positions = (*block.positions[:axis], moved, *block.positions[axis + 1 :])
            blocks.append(replace(block, positions=positions))
    return Whole((*before, section * sharding.sections, *after), tuple(blocks), parts[0].divisor)


def _moved(own: Positions, start: int, width: int, section: int, sections: int) -> Positions:
    """From places in a part, which has `width` of each section, to places in the whole."""
    if isinstance(own, range) and sections == 1:
        return range(own.start + start, own.stop + start)
    number, within = np.divmod(np.asarray(own, np.int64), max(width, 1))
    moved: Array = number * section + start + within
    return moved
