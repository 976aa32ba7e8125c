"""Values as evidence, from a fixed sample of each tensor's elements.

A sample only ever chooses between pairings. Verdicts come from the whole tensors.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tracediff.align.layouts.arrangements import arrangements
from tracediff.align.padding import spread_mask
from tracediff.measure.gathering import elements_at
from tracediff.measure.layouts import arrange
from tracediff.measure.values import common_sample, is_sampled, known_values
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array
from tracediff.trace.model import Entry
from tracediff.trace.quantized.formats import quantized_bits

_SAMPLE_SIZE = 192
_FEWEST_TELLING = 2
_UNKNOWN = 1.0
"""The distance where too few of a part's elements are known."""
_OPEN_FILES = 48
_KEPT_SAMPLES = 1 << 14

UNRELATED = 0.7
"""Beyond this distance two tensors have nothing in common. Independent ones are about 1.4 apart."""
SAME_WEIGHT = 2.0**-7
"""A weight may have been rounded to bfloat16 on its way into the port."""


@dataclass(frozen=True)
class Fit:
    """The candidate in one layout that has the reference's shape."""

    candidate: View
    order: tuple[int, ...]
    distance: float
    is_loose: bool = False


class Sampler:
    """Reads and keeps the samples of views, and says how far apart two are."""

    def __init__(self) -> None:
        self.array = lru_cache(_OPEN_FILES)(_array)
        self.sample = lru_cache(_KEPT_SAMPLES)(self._sample)

    def distance(self, reference: View, candidate: View, padding: Array | None = None) -> float:
        """The `sample_distance` of two views, less what quantising explains."""
        if reference.entry.absent or candidate.entry.absent:
            return 2.0
        checksums = {view.entry.checksum for view in (reference, candidate)}
        is_rearranged = reference.layout or candidate.layout
        if len(checksums) == 1 and None not in checksums and not is_rearranged:
            return 0.0
        if is_sampled(reference, candidate):
            positions, values = common_sample([reference, candidate])
            a, b = map(as_plain_floats, values)
            if a.size < _FEWEST_TELLING:
                return _UNKNOWN
        else:
            positions = sample_positions(reference.size)
            a, b = self.sample(reference), self.sample(candidate)
        if (keep := spread_mask(padding, reference.shape)) is not None:
            kept = np.broadcast_to(keep, reference.shape).flat[positions]
            a, b = a[kept], b[kept]
        distance = sample_distance(a, b)
        coarseness = max(_coarseness(reference), _coarseness(candidate))
        return distance * SAME_WEIGHT / 2 / coarseness if distance < coarseness else distance

    def fits(self, reference: View, candidate: View, padding: Array | None = None) -> list[Fit]:
        """Every layout in which the shapes agree, simplest first."""
        options = arrangements(candidate.shape, reference.shape)
        views = (candidate.then(*option.layout) for option in options)
        return [
            Fit(view, option.order, self.distance(reference, view, padding), option.is_loose)
            for view, option in zip(views, options, strict=True)
        ]

    def nearest(self, reference: View, candidate: View, padding: Array | None = None) -> float:
        """The distance in the best layout; infinite if there is none."""
        fits = self.fits(reference, candidate, padding)
        return min((fit.distance for fit in fits), default=math.inf)

    def slack(self, view: View) -> float:
        """How far quantising may have moved any one element."""
        coarseness = _coarseness(view)
        return coarseness and coarseness * float(np.abs(self.sample(view)).max(initial=0))

    def is_constant(self, view: View) -> bool:
        """Whether a tensor is absent, or all of its sampled elements are equal.

        Such a tensor, like a new bias, equals too many others to be identified by its values.
        """
        return view.entry.absent or bool(np.all(self.sample(view) == self.sample(view)[:1]))

    def _sample(self, view: View) -> Array:
        if view.is_sampled:
            return as_plain_floats(*known_values(view))
        elements = arrange(self.array(view.entry), view.layout)
        return as_plain_floats(elements_at(elements, sample_positions(view.size)))


def sample_distance(a: Array, b: Array) -> float:
    """The mean difference over the mean size: 0 for equal samples, and at most 2."""
    gap = np.abs(a - b).sum()
    return float(2 * gap / (np.abs(a).sum() + np.abs(b).sum())) if gap else 0.0


def as_plain_floats(values: Array) -> Array:
    """Finite float64 values that can be summed."""
    with np.errstate(all="ignore"):
        plain = values.real.astype(np.float64)
    if not np.isfinite(plain).all():
        plain = np.nan_to_num(plain)
    bounded: Array = np.minimum(np.maximum(plain, -1e300), 1e300)
    return bounded


def _coarseness(view: View) -> float:
    """Within this distance, a quantised tensor is as good as equal to another."""
    bits = quantized_bits(view.entry.dtype)
    return min(max(0.25, 3 * 2.0**-bits), UNRELATED) if bits else 0.0


def _array(entry: Entry) -> Array:
    return View(entry).elements()


@lru_cache(maxsize=1024)
def sample_positions(size: int) -> Array:
    """The flat indices at which a tensor of this size is sampled.

    They always include the first and the last element, which no transposition moves.
    """
    if size <= _SAMPLE_SIZE:
        return np.arange(size)
    inner = np.sort(np.random.default_rng(0).integers(size, size=_SAMPLE_SIZE - 2))
    return np.concatenate([[0], inner, [size - 1]])
