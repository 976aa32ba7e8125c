"""Finds each tensor's namesakes on the other ranks, and how the ranks are laid out."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from tracediff.align.ranks.whole import Whole, joined
from tracediff.config.placement_rules import REPLICATED, Sharding
from tracediff.errors import DamagedTraceError
from tracediff.grouping import grouped
from tracediff.trace.model import Call, Entry, Trace
from tracediff.trace.placement import Placement

Grid = tuple[tuple[int, ...], ...]
"""The ranks in rows. With one kind of parallelism there is one row."""
Shardings = tuple[Sharding, Sharding]
"""How the rows are joined, and how the ranks within each row are."""
DIRECTIONS = (0, 1)

_Item = TypeVar("_Item", Entry, Call)


@dataclass(frozen=True, eq=False)
class DistributedTensor:
    """One tensor of the program, as the ranks hold it."""

    entries: Sequence[Entry]
    rows: Sequence[Sequence[Whole]]
    """What each rank knows of it: its own tensor, or the whole that its framework declared."""
    is_on_grid: bool

    @cached_property
    def entry(self) -> Entry:
        return next((entry for entry in self.entries if not entry.absent), self.entries[0])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows[0][0].shape

    @cached_property
    def content(self) -> Hashable:
        return tuple(part.content for row in self.rows for part in row)

    def lines(self, direction: int) -> Sequence[Sequence[Whole]]:
        return self.rows if direction else list(zip(*self.rows, strict=True))

    def is_known(self, direction: int) -> bool:
        """Whether there is nothing to join in this direction."""
        return all(part is line[0] for line in self.lines(direction) for part in line)

    def is_uniform(self, direction: int) -> bool:
        return all(p.content == line[0].content for line in self.lines(direction) for p in line)

    def joined(self, shardings: Shardings) -> Whole | None:
        rows = [row[0] if self.is_known(1) else joined(row, shardings[1]) for row in self.rows]
        wholes = [row for row in rows if row is not None]
        if len(wholes) < len(rows):
            return None
        return wholes[0] if self.is_known(0) else joined(wholes, shardings[0])

    def fixed(self, shardings: Shardings) -> Shardings:
        across, within = (REPLICATED if self.is_known(d) else shardings[d] for d in DIRECTIONS)
        return across, within


def distributed_tensors(trace: Trace) -> list[DistributedTensor]:
    """In the order of recording. Of an unfinished trace, only what every rank got to."""
    groups = in_step(trace.entries, _identity)
    if not trace.complete:
        groups = [g for g in groups if len(g) == trace.ranks and trace.provisional.isdisjoint(g)]
    parts = [_parts(trace, entries) for entries in groups]
    grid = _grid(parts, trace.ranks) if groups else ()
    tensors = []
    for entries, held in zip(groups, parts, strict=True):
        is_on_grid = len(held) == trace.ranks
        rows = [[held[rank] for rank in row] for row in (grid if is_on_grid else [tuple(held)])]
        tensors.append(DistributedTensor(entries, rows, is_on_grid))
    return tensors


def in_step(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    """Groups the ranks' versions of each item, in the order of recording.

    An item that earlier ranks lack is placed after the one that it follows on its own rank.
    """
    groups: dict[Hashable, list[_Item]] = {}
    places: dict[Hashable, tuple[int, ...]] = {}
    for rank, own in grouped(items, lambda item: item.rank).items():
        repeats: Counter[Hashable] = Counter()
        anchor: tuple[int, ...] = ()
        for number, item in enumerate(own):
            name = key(item)
            repeats[name] += 1
            name = name, repeats[name]
            groups.setdefault(name, []).append(item)
            if name in places:
                anchor = max(anchor, places[name])
            else:
                places[name] = (*anchor, rank, number)
    return [groups[name] for name in sorted(groups, key=places.__getitem__)]


def _identity(entry: Entry) -> Hashable:
    # A call's tensor is an input of the model or an activation by its bits, so ranks may differ.
    stage = entry.stage if entry.call is None else None
    return entry.step, stage, entry.role, entry.root, entry.name, entry.slot, entry.occurrence


def _parts(trace: Trace, entries: Sequence[Entry]) -> dict[int, Whole]:
    present = [entry for entry in entries if not entry.absent] or entries[:1]
    parts = {entry.rank: Whole.of(entry) for entry in present}
    shards = [(e, Placement.of(e.placement or {}, e.shape)) for e in present if _is_shard(e)]
    for group in grouped(shards, lambda shard: shard[1].group).values():
        if (whole := Whole.declared(group)) is None:
            entry = group[0][0]
            problem = f"the shards of {entry.name!r} at step {entry.step} do not make a whole"
            raise DamagedTraceError(trace.path, problem)
        parts |= {entry.rank: whole for entry, _ in group}
    return parts


def _is_shard(entry: Entry) -> bool:
    """Not so one that a single process held whole, over its devices."""
    return entry.placement is not None and "devices" not in entry.placement


def _grid(parts: Iterable[Mapping[int, Whole]], ranks: int) -> Grid:
    """The ranks as a 2-D grid, inferred from which of them hold equal tensors. One row by default.

    With two kinds of parallelism, many tensors are equal within groups of one size.
    """
    votes: Counter[Grid] = Counter()
    for held in (held for held in parts if len(held) == ranks):
        contents = {rank: part.content for rank, part in held.items()}
        groups = tuple(map(tuple, grouped(contents, contents.__getitem__).values()))
        if 1 < len(groups) < ranks and len(set(map(len, groups))) == 1:
            votes[min(groups, tuple(zip(*groups, strict=True)))] += 1
    return max(votes, key=votes.__getitem__, default=(tuple(range(ranks)),))
