"""How near a whole is to a tensor of the other side, judged by a sample of both."""

from collections.abc import Hashable, Iterator
from functools import cache

import numpy as np

from tracediff.align.layouts.arrangements import arrangements
from tracediff.align.ranks.distributed import DistributedTensor
from tracediff.align.ranks.sharded import Sharded
from tracediff.align.ranks.values import values_at
from tracediff.align.ranks.whole import Whole
from tracediff.align.sampling import Sampler, as_plain_floats, sample_distance, sample_positions
from tracediff.align.side import belongs_to_weight
from tracediff.grouping import grouped
from tracediff.measure.layouts import Shape, Slice
from tracediff.measure.values import common_sample
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array
from tracediff.trace.model import Entry

_LOOKALIKES = 3


class Similarity:
    """Measures how far apart the samples of two sides' wholes are."""

    def __init__(self) -> None:
        self._sampler = Sampler()
        self._known = cache(_known)
        self._ends = cache(self._find_ends)

    def distances(self, ref: Whole, cand: Whole, call: int = 0, calls: int = 1) -> list[float]:
        """The sample distance for each version of the two sides' replicas. Empty if no layout fits.

        `ref` may be micro-batch number `call` of `calls`, which together make up `cand`.
        """
        if ref.entry.absent or cand.entry.absent:
            return []
        if View(ref.entry).is_sampled and not View(cand.entry).is_sampled:
            return self.distances(cand, ref)
        if View(cand.entry).is_sampled:
            views = _views(cand.entry, ref, call, calls)
            return min((self._from_sample(ref, view) for view in views), key=min, default=[])
        if cand.is_plain and not cand.is_disputed:
            layouts = [
                [self._sampler.sample(view)] for view in _views(cand.entry, ref, call, calls)
            ]
        elif ref.shape == cand.shape:
            layouts = [list(map(self._sample, cand.versions()))]
        else:
            return self.distances(cand, ref) if ref.is_plain and not ref.is_disputed else []
        own = list(map(self._sample, ref.versions())) if layouts else []
        found = ([sample_distance(a, b) for a in own for b in samples] for samples in layouts)
        return min(found, key=min, default=[])

    def lookalikes(self, whole: Whole, other: Sharded) -> list[DistributedTensor]:
        """Tensors of that size whose first and last elements, which no layout moves, are near."""
        key = _sort(whole.entry), whole.size
        if not (whole.size and (tensors := self._known(other).get(key))):
            return []
        own = np.array([self._sample(version)[[0, -1]] for version in whole.versions()])
        gaps = np.abs(self._ends(other, key)[:, None] - own).sum(axis=2).min(axis=1)
        return [tensors[n] for n in np.argsort(gaps, kind="stable")[:_LOOKALIKES]]

    def is_offered(self, whole: Whole, other: Sharded) -> bool:
        """Whether the other side has some such tensor of this shape, or of its transpose."""
        tensors = self._known(other).get((_sort(whole.entry), whole.size), ())
        return any(_sizes(tensor.shape) == _sizes(whole.shape) for tensor in tensors)

    def is_constant(self, tensor: DistributedTensor) -> bool:
        samples = [self._sample(part) for row in tensor.rows for part in row]
        return np.unique(np.concatenate(samples)).size <= 1

    def _from_sample(self, ref: Whole, sampled: View) -> list[float]:
        positions, [cand] = common_sample([sampled])
        own = (values_at(version, positions, self._sampler.array) for version in ref.versions())
        return [sample_distance(values, as_plain_floats(cand)) for values in own]

    def _sample(self, whole: Whole) -> Array:
        if View(whole.entry).is_sampled:
            return self._sampler.sample(View(whole.entry))
        return values_at(whole, sample_positions(whole.size), self._sampler.array)

    def _find_ends(self, side: Sharded, key: Hashable) -> Array:
        return np.array([self._sample(t.rows[0][0])[[0, -1]] for t in self._known(side)[key]])


def _known(side: Sharded) -> dict[Hashable, list[DistributedTensor]]:
    """The tensors that are whole as they are."""
    plain = (t for t in side.tensors if t.is_uniform(0) and t.is_uniform(1) and not t.entry.absent)
    distinct = {(_sort(tensor.entry), tensor.content): tensor for tensor in plain}
    return grouped(distinct.values(), lambda t: (_sort(t.entry), t.rows[0][0].size))


def _sort(entry: Entry) -> Hashable:
    return entry.step, entry.stage if belongs_to_weight(entry) else None


def _sizes(shape: Shape) -> list[int]:
    return sorted(size for size in shape if size != 1)


def _views(entry: Entry, like: Whole, call: int, calls: int) -> Iterator[View]:
    view, shape = View(entry), like.shape
    if entry.shape == shape:
        yield view
    # Only a weight is commonly stored transposed; trying every order for the rest is slow.
    is_weight = belongs_to_weight(entry)
    for option in arrangements(entry.shape, shape) if is_weight or entry.shape != shape else ():
        if option.layout:
            yield view.then(*option.layout)
    if calls > 1 and like.size and shape and entry.shape == (calls * shape[0], *shape[1:]):
        start = call % calls * shape[0]
        yield view.then(Slice(0, start, start + shape[0]))
