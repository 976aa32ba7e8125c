"""The ways in which one shape can be a rearrangement of another."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise, permutations
from operator import mul

from tracediff.measure.layouts import Layout, Permute, Reshape, Shape, shape_after

_MOST_PERMUTED_AXES = 5
_MOST_SHUFFLES = 2000


@dataclass(frozen=True)
class Arrangement:
    """One way to bring a shape into another."""

    layout: Layout
    order: tuple[int, ...]
    """How the axes move, whatever their sizes. Empty where the elements keep their order."""
    is_loose: bool = False
    """Whether it both splits and merges axes, which many shapes allow by chance."""


@lru_cache(maxsize=4096)
def arrangements(source: Shape, target: Shape) -> tuple[Arrangement, ...]:
    """Transpose, and split or merge axes, to turn `source` into `target`. Simplest first."""
    if 0 in source:
        return (Arrangement((), ()),) if source == target else ()
    if math.prod(source) != math.prod(target):
        return ()
    found: dict[tuple[Shape, tuple[int, ...]], Arrangement] = {}
    if _regroups(source, target):
        is_loose = not _only_splits_or_merges(source, target)
        found[(), ()] = Arrangement(_steps(source, source, None, target), (), is_loose)
    axes, wanted = _squeezed(source), _squeezed(target)
    for order in _orders(len(axes)):
        if _regroups(tuple(axes[axis] for axis in order), target):
            found[axes, order] = Arrangement(_steps(source, axes, order, target), order)
    for order in _orders(len(wanted)) if len(wanted) > len(axes) else ():
        split = tuple(wanted[order.index(axis)] for axis in range(len(order)))
        if _regroups(split, source):
            found[split, order] = Arrangement(_steps(source, split, order, target), order)
    return tuple(found.values())


@dataclass(frozen=True)
class Shuffle:
    """A transposition inside one axis: it is split in three, and the last two parts swap.

    Flattening an image channels-first or channels-last is one, and so is RoPE's pairing.
    """

    parts: tuple[int, int, int]

    def layouts(self, shape: Shape) -> Iterator[Layout]:
        """This shuffle, applied to each axis that is as long as it."""
        for axis, length in enumerate(shape):
            if length == math.prod(self.parts):
                order = [*range(len(shape) + 2)]
                order[axis + 1], order[axis + 2] = axis + 2, axis + 1
                split = (*shape[:axis], *self.parts, *shape[axis + 1 :])
                yield Reshape(split), Permute(tuple(order)), Reshape(shape)


def shuffles(shape: Shape) -> list[Shuffle]:
    found = [
        Shuffle((outer, middle, length // outer // middle))
        for length in dict.fromkeys(shape)
        for outer in divisors(length)
        for middle in divisors(length // outer)[1:-1]
    ]
    return found[:_MOST_SHUFFLES]


@lru_cache(maxsize=1024)
def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def _orders(axes: int) -> list[tuple[int, ...]]:
    return list(permutations(range(axes)))[1:] if axes <= _MOST_PERMUTED_AXES else []


def _edges(shape: Shape) -> set[int]:
    return set(accumulate(_squeezed(shape), mul))


def _only_splits_or_merges(a: Shape, b: Shape) -> bool:
    return _edges(a) <= _edges(b) or _edges(b) <= _edges(a)


def _regroups(a: Shape, b: Shape) -> bool:
    """Whether the shapes differ only by splitting and merging neighbouring axes."""
    if _only_splits_or_merges(a, b):
        return True
    edges_a, edges_b = _edges(a), _edges(b)
    # As for [batch * time, heads, dim] and [batch, time, heads * dim], but never two matrices.
    nested = all(later % earlier == 0 for earlier, later in pairwise(sorted(edges_a | edges_b)))
    return nested and len(edges_a & edges_b) > 1


def _steps(source: Shape, split: Shape, order: tuple[int, ...] | None, target: Shape) -> Layout:
    layout: Layout = () if split == source else (Reshape(split),)
    if order is not None:
        layout += (Permute(order),)
    return layout if shape_after(layout, source) == target else (*layout, Reshape(target))
