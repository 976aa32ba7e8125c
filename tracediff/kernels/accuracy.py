"""Judges a kernel's values against the reference's in a wider type, by the two sides' errors.

The reference may be exact by luck, so its error has a floor: what one rounding of the terms does.
No formula is known for those terms. They are measured, by running it on nudged inputs.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from tracediff.judge import tuning
from tracediff.judge.noise.precision import BFLOAT16_EPS, FLOAT32_EPS
from tracediff.kernels.cases import Case
from tracediff.kernels.example import Kind
from tracediff.kernels.running import GRADIENT_OF, BoundKernel, CallValues
from tracediff.kernels.values import VALUES, WITH_TIES, rms
from tracediff.trace.dtypes import Array, dtype_named

Values = Mapping[str, Array]
_FLOAT32_STEPS = 16
"""In float32 a kernel may use a faster `exp`, or another order of operations."""
_SUMMED_PER_STEP = 8
"""A plain float32 loop over equal terms loses one step for this many."""
_FLOAT64_SHARE = 1e-3
"""What float64 is allowed of float32's error, since its ports often keep a float32 constant."""
_REFERENCE_GAIN = 3
_NUDGES = (1, 3, 8)
"""Pairs of nudged runs, of which more are made only while an error is not accounted for."""
_LEAST_AXIS = 16
_ZERO = 1e-6


@dataclass(frozen=True)
class Excess:
    """A value's error, where it is furthest beyond what was allowed."""

    error: float
    """Relative to the value's size, as the next two are."""
    reference_error: float
    share: float
    """Of its allowance."""
    is_only_imprecise: bool = False
    """Whether inputs that were rounded once more would explain it."""


def as_floats(values: Array) -> Array:
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], -1)
    return values.astype(np.float64)


def is_exact(values: Array) -> bool:
    return dtype_named(values.dtype.name).is_exact


def is_judged(values: Values, usual: Values) -> bool:
    """Whether they are finite. An infinity is meant, as in a mask, if the example has one too."""
    floats = ((as_floats(x), as_floats(usual.get(name, np.zeros(1)))) for name, x in values.items())
    return all((np.isfinite(x) | (np.isinf(x) & np.isinf(like).any())).all() for x, like in floats)


class Yardstick:
    """What rounding may do to the reference's values in one case."""

    def __init__(
        self,
        reference: BoundKernel,
        case: Case,
        inputs: Sequence[Array],
        own: CallValues,
        usual: Values,
        *,
        is_hasty: bool = False,
    ) -> None:
        """`own` is what the reference gave, and `usual` what it gave for the example."""
        self._reference, self._case, self._inputs = reference, case, inputs
        self._own, self.expected, self._usual = own, own.values, usual
        self._random = np.random.default_rng(reference.cases.seed)
        self._nudges = _NUDGES[:1] if is_hasty else _NUDGES
        self._moved: list[Values] = []
        self._longest = max(max(x.shape, default=1) for x in inputs)
        self._eps = _coarsest([*inputs, *own.results.values()])
        wide_step = FLOAT32_EPS * (_FLOAT32_STEPS + self._longest / _SUMMED_PER_STEP)
        self._fine = wide_step * (_FLOAT64_SHARE if self._eps < FLOAT32_EPS else 1)
        self.step = max(self._eps, self._fine)
        """The relative error that one value may have."""

    def excess(self, name: str, candidate: Array) -> Excess | None:
        """None if the candidate's value is as near to the truth as can be asked."""
        expected = self.expected[name]
        with np.errstate(all="ignore"):
            if is_exact(expected):
                return self._of_choices(name, as_floats(candidate))
            own, other = map(_finite, (expected, candidate))
            if _share(other - own, tuning.ROUNDING_RMS * self.step * _by_rows(own)) <= 1:
                return None
            truth = _finite(self.truth[name])
            found = Excess(
                rms(other - truth) / (rms(truth) or 1), rms(own - truth) / (rms(truth) or 1), 0
            )
            for floor in self._floors(name, self._nudges):
                if (share := _share(other - truth, floor)) <= 1:
                    return self._in_precision(name, found)
        return Excess(found.error, found.reference_error, share)

    def floor(self, name: str) -> Array:
        """How far rounding may move each element."""
        with np.errstate(all="ignore"):
            if is_exact(self.expected[name]):
                return self._spread(name, self._nudged(_NUDGES[1]))
            *_, last = self._floors(name, _NUDGES[1:2])
        return last

    def _floors(self, name: str, nudges: Sequence[int]) -> Iterator[Array]:
        """Ever higher, as more is measured."""
        truth, expected = _finite(self.truth[name]), self.expected[name]
        least = max(
            dtype_named(expected.dtype.name).smallest,
            float(np.finfo(np.float32).tiny),
            self._fine * rms(_finite(self._usual.get(name, truth))),
            self._cancelled(name, truth, float(_row_sizes(truth).max(initial=0))),
        )
        own = _REFERENCE_GAIN * _by_rows(_finite(expected) - truth)
        yield (floor := np.maximum(np.maximum(own, self.step * _by_rows(truth)), least))
        for flipped in self._with_other_signs:
            if name in flipped and flipped[name].shape == expected.shape:
                floor = np.maximum(floor, self.step * _row_sizes(_finite(flipped[name])))
        for count in nudges:
            yield np.maximum(floor, _by_rows(self._spread(name, self._nudged(count))))

    def _cancelled(self, name: str, truth: Array, uncancelled: float) -> float:
        """For a gradient, one rounding of the terms that cancel in it, whatever its row's size.

        Those are as large as `uncancelled` or, in an odd case, its largest element. If it is truly
        zero, they are as large as the loss's terms, divided by its argument.
        """
        own, arguments = self._own, self._reference.cases.example.arguments
        given = (
            x for a, x in zip(arguments, self._inputs, strict=True) if name == GRADIENT_OF + a.name
        )
        if (values := next(given, None)) is None:
            return 0.0
        terms = (_finite(own.results[key]) * _finite(x) for key, x in own.entering.items())
        size = math.hypot(*map(np.linalg.norm, terms)) / float(np.linalg.norm(_finite(values)) or 1)
        sizes = [uncancelled, size if rms(truth) <= _ZERO * size else 0.0]
        if not self._is_ordinary:
            sizes += [abs(truth).max(), self._growth * rms(_finite(self._usual.get(name, truth)))]
        return self.step * float(max(sizes))

    @property
    def _growth(self) -> float:
        """How many times the example's size an input has. A gradient's terms may grow as much."""
        given = zip(self._reference.cases.example.arguments, self._inputs, strict=True)
        sizes = ((rms(_finite(x)), rms(_finite(a.values))) for a, x in given if a.kind is Kind.DATA)
        return max([1.0, *(new / old for new, old in sizes if old)])

    @property
    def _is_ordinary(self) -> bool:
        """Odd values and short axes make sound algorithms noisy."""
        is_short = any(new < min(old, _LEAST_AXIS) for old, new in self._case.sizes)
        return not (is_short or self._case.variation in VALUES)

    def _in_precision(self, name: str, found: Excess) -> Excess | None:
        truth = _finite(self.truth[name])
        is_telling = self._is_ordinary and truth.size >= tuning.LEAST_FOR_ERROR_RATIO
        if self._eps <= FLOAT32_EPS or not is_telling:
            return None
        least = tuning.ROUNDING_RMS * self._cancelled(name, truth, rms(truth))
        least = max(least, dtype_named(self.expected[name].dtype.name).smallest)
        floor = max(
            tuning.ROUNDING_RMS * self.step, least / (rms(truth) or 1), found.reference_error
        )
        share = found.error / (tuning.MOST_ERROR_RATIO * floor)
        return Excess(found.error, found.reference_error, share, True) if share > 1 else None

    def _of_choices(self, name: str, candidate: Array) -> Excess | None:
        """Integers may differ only where a nudge tips the reference's own."""
        wrong = candidate != as_floats(self.expected[name])
        if wrong.any():
            wrong &= candidate != as_floats(self.truth[name])
        for count in self._nudges if wrong.any() else ():
            runs = self._with_ties_kept if self._breaks_ties_by_rule(name) else self._nudged(count)
            if not (wrong := wrong & (self._spread(name, runs) == 0)).any():
                break
        return Excess(float(wrong.mean()), 0.0, math.inf) if wrong.any() else None

    def _breaks_ties_by_rule(self, name: str) -> bool:
        """Whether the reference takes the first of equal values, or the last, as `argmax` does."""
        truth = self.truth[name]
        runs = self._with_ramps if self._case.variation in WITH_TIES else ()
        return any(np.array_equal(run.get(name, ()), truth) for run in runs)

    def _spread(self, name: str, runs: Sequence[Values]) -> Array:
        truth = as_floats(self.truth[name])
        alike = (
            run[name] for run in runs if name in run and run[name].shape == self.truth[name].shape
        )
        moves = (abs(_finite(as_floats(x) - truth)) for x in alike)
        return reduce(np.maximum, moves, np.zeros_like(truth))

    @cached_property
    def truth(self) -> Values:
        return self._widest[0]

    @cached_property
    def _widest(self) -> tuple[Values, type | None]:
        """The values in the widest type that the reference takes, and that type."""
        for dtype in (np.float64, np.float32) if self._eps > FLOAT32_EPS else (np.float64,):
            found = self._run(
                [x if is_exact(x) or x.dtype.kind == "c" else x.astype(dtype) for x in self._inputs]
            )
            if all(k in found and found[k].shape == v.shape for k, v in self.expected.items()):
                return found, dtype
        return self.expected, None

    def _run(self, inputs: Sequence[Array]) -> Values:
        """Nothing, if the reference refuses these inputs."""
        try:
            return self._reference.run(self._case, inputs, entering=self._own.entering).values
        except Exception:
            return {}

    def _changed(self, change: Callable[[Array], Array]) -> Values:
        """With each float input changed."""
        arguments, wide = self._reference.cases.example.arguments, self._widest[1]
        return self._run(
            [
                np.asarray(change(x.astype(np.float64)) if a.kind is not Kind.BUFFER else x).astype(
                    wide or x.dtype
                )
                if a.is_float
                else x
                for a, x in zip(arguments, self._inputs, strict=True)
            ]
        )

    def _both_ways(self, change: Callable[[Array, Array], Array]) -> list[Values]:
        """Two runs, with random signs and with their opposites, so that one crosses any edge."""
        seed = self._random.integers(1 << 32)

        def run(way: int) -> Values:
            random = np.random.default_rng(seed)
            return self._changed(lambda x: change(x, way * random.choice([-1, 1], x.shape)))

        return [run(1), run(-1)]

    def _nudged(self, pairs: int) -> Sequence[Values]:
        """A zero is nudged too, since it may lie on a kink."""
        while len(self._moved) < 2 * pairs:
            self._moved += self._both_ways(
                lambda x, signs: x + signs * self.step * np.where(x, x, _ZERO * rms(_finite(x)))
            )
        return self._moved

    @cached_property
    def _with_other_signs(self) -> Sequence[Values]:
        """These show how large the terms are, where the result itself has cancelled."""
        return self._both_ways(lambda x, signs: np.where(np.isfinite(x), x * signs, x))

    @cached_property
    def _with_ties_kept(self) -> Sequence[Values]:
        def nudge(x: Array, signs: Array) -> Array:
            _, firsts, places = np.unique(x, return_index=True, return_inverse=True)
            return np.asarray(x * (1 + self.step * signs.ravel()[firsts][places].reshape(x.shape)))

        return [run for _ in range(_NUDGES[-1]) for run in self._both_ways(nudge)]

    @cached_property
    def _with_ramps(self) -> Sequence[Values]:
        def ramp(x: Array) -> Array:
            return np.linspace(0, self._fine * (rms(_finite(x)) or 1), x.size).reshape(x.shape)

        return [self._changed(lambda x: x + ramp(x)), self._changed(lambda x: x - ramp(x))]


def _coarsest(tensors: Sequence[Array]) -> float:
    """Types below half precision are widened before anything is computed from them."""
    every = (dtype_named(x.dtype.name).eps for x in tensors)
    return max((eps for eps in every if 0 < eps <= BFLOAT16_EPS), default=FLOAT32_EPS)


def _finite(values: Array) -> Array:
    return np.nan_to_num(as_floats(values), nan=0, posinf=0, neginf=0)


def _row_sizes(values: Array) -> Array:
    return np.sqrt(np.mean(np.square(values), -1, keepdims=True)) if values.ndim else abs(values)


def _by_rows(values: Array) -> Array:
    """Each element's size, or its row's if that is larger."""
    return np.asarray(np.maximum(abs(values), _row_sizes(values)))


def _share(error: Array, floor: Array) -> float:
    """The largest share of its allowance that any element, any row or the whole has."""
    if not error.any():
        return 0.0
    ratios = np.where(error == 0, 0, error / floor)
    groups = abs(ratios), _row_sizes(ratios), np.asarray(rms(ratios))
    return max(float(x.max()) / _by_chance(ratios.size // x.size, x.size) for x in groups)


def _by_chance(elements: int, groups: int) -> float:
    """How far beyond the expected error the worst of so many groups of elements may be."""
    return 1 + max(tuning.DEVIATIONS, math.sqrt(2 * math.log(groups))) / math.sqrt(elements)
