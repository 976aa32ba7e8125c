"""Chooses layouts for weights whose values say nothing, as in two randomly initialised models."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import combinations

from tracediff.align.sampling import UNRELATED, Fit
from tracediff.align.side import owner_of
from tracediff.align.weights.links import Link, Links
from tracediff.grouping import grouped

Order = tuple[int, ...]


def layouts_by_shape(links: Links, fits: Mapping[Link, Sequence[Fit]]) -> dict[Link, Fit]:
    """Layers of one class share a layout, which those that are not square give away."""
    blind = [
        link
        for link, options in fits.items()
        if options and min(f.distance for f in options) > UNRELATED
    ]
    is_transposed = {
        _attribute(link) for link in blind if [f.order for f in fits[link]] == [(1, 0)]
    }
    chosen: dict[Link, Fit] = {}
    for alike in grouped(blind, lambda link: _kind(links, link)).values():
        shared = set.intersection(*({fit.order for fit in fits[link]} for link in alike))
        if _attribute(alike[0]) in is_transposed and _is_matrix(alike[0]):
            # A matrix with split heads is transposed by moving its axes round.
            shared = set(filter(_is_rotation, shared)) or shared
        if shared:
            order = min(shared, key=lambda order: (_swaps(order), order))
            chosen |= {link: next(f for f in fits[link] if f.order == order) for link in alike}
    return chosen


def _kind(links: Links, link: Link) -> Hashable:
    types = []
    for side, view in ((links.reference, link.reference), (links.candidate, link.candidate)):
        calls = side.calls_of.get(owner_of(view.entry))
        types.append((calls[0].type if calls else None, sum(length > 1 for length in view.shape)))
    has_split_heads = len(link.reference.shape) != len(link.candidate.shape)
    return (
        _attribute(link),
        *types,
        has_split_heads and (link.reference.shape, link.candidate.shape),
    )


def _attribute(link: Link) -> tuple[str, ...]:
    return tuple(view.entry.path.rpartition(".")[2] for view in (link.reference, link.candidate))


def _is_matrix(link: Link) -> bool:
    return 2 in (len(link.reference.shape), len(link.candidate.shape))


def _is_rotation(order: Order) -> bool:
    return bool(order) and all((order[0] + n) % len(order) == axis for n, axis in enumerate(order))


def _swaps(order: Order) -> int:
    return sum(a > b for a, b in combinations(order, 2))
