"""What the detectors are given to look at, and what they answer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from tracediff.align.model import SIDES, Pair
from tracediff.align.side import belongs_to_weight
from tracediff.explain.axes import Axis, axes_of
from tracediff.explain.regions import RegionSide
from tracediff.judge.model import Divergence, Judgement, Quantity, Ruling
from tracediff.judge.noise.precision import FLOAT32_EPS, stored_eps
from tracediff.measure.floats import finite_floats
from tracediff.measure.layouts import Slice
from tracediff.measure.sketches.estimates import sampled_sides
from tracediff.trace.dtypes import Array
from tracediff.trace.model import Entry
from tracediff.trace.stages import Stage

_MOST_ELEMENTS = 1 << 22
_EXPLAINED = 0.3
"""The share of the error that a cause may leave; twice that, if it is well within rounding."""

Kind = Literal[
    "accumulation",
    "activation",
    "all_reduce",
    "argument",
    "attention_scale",
    "cache",
    "clamp",
    "eps",
    "factor",
    "finite",
    "heads",
    "inputs",
    "lost_update",
    "mask",
    "missing",
    "nan",
    "nibble_order",
    "nonzero",
    "normalization",
    "offset",
    "operation",
    "optimizer",
    "overflow",
    "padding",
    "permutation",
    "position",
    "precision",
    "quantizer_rounding",
    "quantizer_scale",
    "random",
    "reduction",
    "replicas",
    "residual",
    "sampling",
    "scale_rounding",
    "setting",
    "shape",
    "shift",
    "softmax",
    "statistic",
    "stopped_gradient",
    "swizzle",
    "ties",
    "transpose",
    "unfinished",
    "unwritten",
    "weights",
]
"""Names for programs to go by. More may be added; none may change."""


@dataclass(frozen=True)
class Cause:
    kind: Kind
    text: str
    evidence: str


@dataclass(frozen=True, eq=False)
class FaultContext:
    divergence: Divergence
    judgement: Judgement
    region: Sequence[RegionSide | None] = (None, None)

    @property
    def ruling(self) -> Ruling:
        return self.divergence.ruling

    @property
    def entry(self) -> Entry:
        return self.ruling.entry

    @cached_property
    def lone_weights(self) -> tuple[list[Entry], list[Entry]]:
        """Each side's first weights within the blamed module that have no partner."""
        found: tuple[list[Entry], list[Entry]] = [], []
        for side, call, own in zip(SIDES, self.divergence.calls or (), found, strict=False):
            lone = (item.entry for item in self.judgement.unpaired if item.side == side)
            first = (e for e in lone if e.stage is Stage.PARAMETERS and not e.step)
            within = (e for e in first if not call.path or e.path.startswith(f"{call.path}."))
            own.extend(filter(belongs_to_weight, within))
        return found

    @cached_property
    def values(self) -> tuple[Array, Array]:
        """The reference and the candidate."""
        return elements_of(self.ruling.pair)

    @cached_property
    def axes(self) -> Sequence[Axis]:
        return axes_of(self.ruling.pair, self.judgement.alignment.reference)

    @cached_property
    def allowed(self) -> float:
        """The relative error that counts as rounding here."""
        allowances = (
            check.allowed for check in self.ruling.checks if check.quantity is Quantity.ERROR
        )
        return next(allowances, 8 * max(stored_eps(self.ruling.pair), FLOAT32_EPS))

    @cached_property
    def error(self) -> float:
        return relative_error(*self.values)

    def is_explained_by(self, prediction: Array) -> bool:
        """Whether the candidate is this, with only rounding left over."""
        remaining = relative_error(prediction, self.values[1])
        is_plain_rounding = remaining <= min(self.allowed / 3, 2 * _EXPLAINED * self.error)
        return is_plain_rounding or remaining <= min(self.allowed, _EXPLAINED * self.error)

    def operands(self) -> Iterator[Ruling]:
        """The tensors that the blamed code had in hand, latest first."""
        measurable = (r for r in reversed(self.divergence.agreeing) if r.pair.is_measurable)
        return (ruling for ruling in measurable if not ruling.pair.reference.dtype.is_exact)


def elements_of(pair: Pair) -> tuple[Array, Array]:
    """For a detector that can do with a sketch's flat sample in place of the values."""
    return sampled_sides(pair.reference, pair.candidate) if pair.is_sampled else values_of(pair)


def values_of(pair: Pair) -> tuple[Array, Array]:
    """Both sides as finite floats, zero at padding. A huge pair is cut along its longest axis."""
    views, keep = (pair.reference, pair.candidate), pair.keep
    shape, size = pair.reference.shape, pair.reference.size
    if size > _MOST_ELEMENTS:
        axis = int(np.argmax(shape))
        cut = Slice(axis, 0, max(shape[axis] * _MOST_ELEMENTS // size, 1))
        views = views[0].then(cut), views[1].then(cut)
        keep = None if keep is None else cut.apply(np.broadcast_to(keep, shape))
    ref, cand = (finite_floats(view.read()) for view in views)
    return (ref, cand) if keep is None else (ref * keep, cand * keep)


def relative_error(a: Array, b: Array) -> float:
    """Row by row, so that one huge row does not speak for the rest."""
    length = a.shape[-1] if a.ndim > 1 and a.shape[-1] >= 8 else a.size
    a, b = a.reshape(-1, length), b.reshape(-1, length)
    sizes = np.maximum(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))
    if not (used := sizes > 0).any():
        return 0.0
    errors = np.linalg.norm(a - b, axis=1)[used] / np.maximum(sizes[used], np.median(sizes) / 4)
    return math.sqrt(np.mean(errors**2))
