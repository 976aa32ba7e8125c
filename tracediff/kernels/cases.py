"""Lists the cases that one example gives, and makes the inputs of each.

They depend only on the example, the options and the seed, so two machines get the same ones.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any, TypedDict

import ml_dtypes
import numpy as np

from tracediff.errors import TracediffError, unknown
from tracediff.kernels.example import Argument, Example, Kind, Sizes
from tracediff.kernels.values import LAYOUTS, VALUES, broadcast, ordinary
from tracediff.trace.dtypes import Array

_AROUND_TILES = (2**power + step for power in range(2, 11) for step in (-1, 0, 1))
SIZES = tuple(sorted([1, 2, *_AROUND_TILES, 6, 24, 96, 200, 4099]))
FLOAT_TYPES = ("float64", "float32", "float16", "bfloat16")
REPEATED = "repeated"
GRADIENT = -1
"""Stands for the entering gradient, where a case names an input."""
_MOST_WORK = 1 << 20
"""A case's work, beyond which its other axes are halved."""
_UNHALVED_GAIN = 4
"""A case that halving leaves so many times dearer than that, and than the usual one, is not run."""
_SHORT = 256
"""A longer axis counts twice in that, since attention's cost grows with its square."""
_MIXED_CASES = 24


class KernelOptions(TypedDict, total=False):
    """What `check_kernel` and `sweep` take beside the example. See `docs/kernels.md`."""

    fixed: Iterable[str | int] | str
    sizes: Mapping[str, Iterable[int]]
    values: Mapping[str | int, Callable[[Array], Array]]
    where: Callable[..., bool]
    gradients: Iterable[str | int] | str | bool
    dtypes: Iterable[Any] | str
    skip: Iterable[str] | str
    seed: int


@dataclass(frozen=True)
class Case:
    """How a case differs from the example."""

    sizes: tuple[tuple[int, int], ...] = ()
    variation: str = ""
    """One of VALUES or LAYOUTS, or REPEATED."""
    target: int = 0
    """The position among the inputs of the one that has the variation."""
    dtype: str = ""
    is_example: bool = False

    def resized(self, sizes: Sizes) -> "Case":
        return replace(self, sizes=tuple((dict(self.sizes) | dict(sizes)).items()))

    def layout_of(self, target: int | None) -> str:
        return self.variation if self.variation in LAYOUTS and target == self.target else ""


EXAMPLE = Case(is_example=True)


@dataclass(frozen=True, eq=False)
class Cases:
    """The cases of one example, under the user's constraints."""

    example: Example
    options: KernelOptions = field(default_factory=KernelOptions)

    def __post_init__(self) -> None:
        for key in self.options.keys() - KernelOptions.__annotations__.keys():
            raise unknown("option", key, KernelOptions.__annotations__)
        for name in set(self._skipped) - {*VALUES, *LAYOUTS, REPEATED}:
            raise unknown("kind of case", name, [*VALUES, *LAYOUTS, REPEATED])

    @property
    def seed(self) -> int:
        return self.options.get("seed", 0)

    def __iter__(self) -> Iterator[Case]:
        own = list(filter(self.is_affordable, self._of_one_type()))
        others = (replace(case, dtype=dtype) for dtype in self._dtypes for case in own)
        return iter(dict.fromkeys([EXAMPLE, *own, *others]))

    def _of_one_type(self) -> Iterator[Case]:
        usual = self._with_sizes({})
        yield usual
        for old, allowed in self.allowed_sizes.items():
            yield from (self._with_sizes({old: new}) for new in allowed)
        yield from map(self._with_sizes, self._in_proportion())
        variations = list(self._variations())
        odd = usual.resized({old: self._odd_size(old, new) for old, new in usual.sizes})
        for case, (variation, target) in product([usual, odd], variations):
            yield replace(case, variation=variation, target=target)
        random, choices = np.random.default_rng(self.seed), [("", 0), *variations]
        for _ in range(_MIXED_CASES if self.allowed_sizes else 0):
            drawn = {
                old: int(random.choice([x for x in allowed if x < _SHORT] or allowed))
                for old, allowed in self.allowed_sizes.items()
                if random.random() < 2 / len(self.allowed_sizes)
            }
            variation, target = choices[random.integers(len(choices))]
            yield replace(self._with_sizes(drawn), variation=variation, target=target)

    def _odd_size(self, old: int, size: int) -> int:
        odd = (new for new in self.allowed_sizes.get(old, ()) if new % 2 and new > 1)
        return min(odd, key=lambda new: (abs(new - size), -new), default=size)

    def _in_proportion(self) -> Iterator[Sizes]:
        """One size may have to stay a multiple of another, as in RoPE or grouped attention."""
        free = [old for old, allowed in self.allowed_sizes.items() if allowed is SIZES and old > 1]
        for small, large in product(free, free):
            if large // small in (2, 3, 4) and not large % small:
                yield from ({small: new, large: new * large // small} for new in (1, 3, 17, 65))

    def _variations(self) -> Iterator[tuple[str, int]]:
        targets = [(GRADIENT, x) for x in ("transposed", "broadcast") if self.has_gradients]
        for target, argument in enumerate(self.example.inputs):
            if argument.values.ndim and argument.name not in self.fixed:
                names = [*VALUES, *LAYOUTS] if argument.kind is Kind.DATA else LAYOUTS[:-1]
                is_flat = argument.values.ndim == 1
                targets += [(target, x) for x in names if not (is_flat and x in LAYOUTS[:2])]
        targets.append((0, REPEATED))
        return ((name, target) for target, name in targets if name not in self._skipped)

    def is_affordable(self, case: Case) -> bool:
        """The sizes that the user has given always are."""
        usual = dict(self._with_sizes({}).sizes)
        given = (old for old, allowed in self.allowed_sizes.items() if allowed is not SIZES)
        sizes = dict(case.sizes) | {old: usual[old] for old in given}
        return self._work(sizes) <= _UNHALVED_GAIN * max(_MOST_WORK, self._work(usual))

    def _work(self, sizes: Sizes) -> float:
        """The product of the sizes. One that a tensor has twice, as an image may, counts twice."""
        shapes = [argument.values.shape for argument in self.example.inputs]
        whole = math.prod(new ** max(x.count(old) for x in shapes) for old, new in sizes.items())
        return float(whole * max([_SHORT, *sizes.values()]) / _SHORT)

    def _with_sizes(self, chosen: Sizes) -> Case:
        """The other axes are halved until the case is quick, which keeps what divides them."""
        sizes = {old: chosen.get(old, old) for old in self.example.axes}
        last = {x.values.shape[-1] for x in self.example.inputs if x.values.ndim}
        while self._work(sizes) > _MOST_WORK:
            halved = [
                old
                for old, allowed in self.allowed_sizes.items()
                if old not in chosen and not sizes[old] % 2
                if allowed is SIZES or sizes[old] // 2 in allowed
                if old not in last or sizes[old] > 16
            ]
            if not halved:
                break
            sizes[max(halved, key=lambda old: sizes[old] * (1 if old in last else 16))] //= 2
        return Case(tuple(sizes.items()))

    @cached_property
    def allowed_sizes(self) -> dict[int, Sequence[int]]:
        """For each size of the example that may change, what it may become."""
        example, fixed = self.example, _several(self.options.get("fixed", ()))
        held = {size for x in example.arguments if x.name in self.fixed for size in x.values.shape}
        held |= set(map(example.size_named, fixed))
        allowed: dict[int, Sequence[int]] = {old: SIZES for old in example.axes if old not in held}
        for name, given in self.options.get("sizes", {}).items():
            if (old := example.size_named(name)) is None or not (own := sorted(set(given))):
                raise TracediffError("sizes takes axes and their sizes: {'x.shape[1]': [8, 16]}.")
            nearest = {min(own, key=lambda x: abs(x - size)) for size in SIZES}
            allowed[old] = own if len(own) <= len(SIZES) else sorted(nearest)
        return allowed

    @cached_property
    def fixed(self) -> set[str]:
        """The names of the arguments, and of the tensors in them, that keep their values."""
        example, fixed = self.example, _several(self.options.get("fixed", ()))
        names = [example.name_of(name) for name in fixed if example.size_named(name) is None]
        return {*names, *(x.name for name in names for x in example.named(name))}

    @cached_property
    def differentiated(self) -> list[Argument]:
        asked, example = self.options.get("gradients"), self.example
        if asked is None:
            return [argument for argument in example.inputs if argument.has_gradient]
        if isinstance(asked, bool):
            return [x for x in example.inputs if asked and x.is_float and x.kind is Kind.DATA]
        return [x for name in _several(asked) for x in example.named(name) if x.is_float]

    @property
    def has_gradients(self) -> bool:
        return bool(self.differentiated)

    @cached_property
    def _skipped(self) -> list[str]:
        return _several(self.options.get("skip", ()))

    @cached_property
    def _dtypes(self) -> list[str]:
        given = _several(self.options.get("dtypes", ()))
        names = [str(getattr(x, "__name__", x)).rpartition(".")[2] for x in given]
        for name in set(names) - set(FLOAT_TYPES):
            raise unknown("float type", name, FLOAT_TYPES)
        return [name for name in names if name != self._main_type]

    @cached_property
    def _main_type(self) -> str:
        """That of the first float. Those of another type, such as a float32 scale, keep theirs."""
        return next((x.values.dtype.name for x in self.example.inputs if x.is_float), "")

    def target_of(self, argument: Argument) -> int | None:
        inputs = self.example.inputs
        return inputs.index(argument) if argument in inputs else None

    def inputs_of(self, case: Case, draw: int = 0) -> list[Array]:
        """The values of each of the example's tensors. Another `draw` gives others like them."""
        with np.errstate(all="ignore"):
            return [self._values(x, case, draw) for x in self.example.arguments]

    def _values(self, argument: Argument, case: Case, draw: int) -> Array:
        example, target, sizes = self.example, self.target_of(argument), dict(case.sizes)
        dtype = argument.values.dtype
        if case.dtype and dtype.name == self._main_type:
            dtype = np.dtype(getattr(ml_dtypes, case.dtype, case.dtype))
        if argument.name in self.fixed or (case.is_example and target is not None):
            return argument.values.astype(dtype)
        random = np.random.default_rng([self.seed, target or 0, draw])
        values = ordinary(argument, example.shape_of(argument, sizes), sizes, random)
        if target == case.target and case.variation in VALUES:
            values = VALUES[case.variation](values, random)
        for name, constrain in self.options.get("values", {}).items():
            values = np.asarray(constrain(values)) if argument in example.named(name) else values
        return (broadcast(values) if case.layout_of(target) == "broadcast" else values).astype(
            dtype
        )

    def admits(self, case: Case) -> bool:
        """Whether the user's `where` holds. It sees the arguments with NumPy's arrays in them."""
        where = self.options.get("where")
        if where is None or case.is_example:
            return True
        return bool(where(*self.example.filled(self.inputs_of(case), dict(case.sizes), self.fixed)))

    def key(self, case: Case) -> str:
        """What `only` takes to run a case again, such as `3x17/transposed:0`."""
        sizes = "x".join(str(new) for _, new in case.sizes)
        parts = sizes, case.variation and f"{case.variation}:{case.target}", case.dtype
        return "example" if case.is_example else "/".join(parts).rstrip("/") or "/"

    def parsed(self, key: str) -> Case:
        if key == "example":
            return EXAMPLE
        sizes, variation, dtype, *_ = [*key.split("/"), "", ""]
        name, _, target = variation.partition(":")
        try:
            news = map(int, filter(None, sizes.split("x")))
            case = Case(
                tuple(zip(self.example.axes, news, strict=True)), name, int(target or 0), dtype
            )
        except ValueError:
            case = None
        if (
            case is None
            or name not in ("", *VALUES, *LAYOUTS, REPEATED)
            or dtype not in ("", *FLOAT_TYPES)
        ):
            raise TracediffError(
                f"only={key!r} is no case of this example. Copy it from its report."
            )
        return case

    def variation_text(self, case: Case) -> str:
        if case.variation in ("", REPEATED):
            return case.variation
        name = "the gradient" if case.target == GRADIENT else self.example.inputs[case.target].name
        return f"{name} {'with ' * case.variation.endswith('s')}{case.variation}"

    def text(self, case: Case) -> str:
        """A case in words, such as `x[3, 17], w[17], x transposed`."""
        if case.is_example:
            return "the example"
        shapes = (
            f"{x.name}{list(self.example.shape_of(x, dict(case.sizes)))}"
            for x in self.example.inputs
            if x.values.ndim
        )
        return ", ".join(filter(None, [*shapes, self.variation_text(case), case.dtype]))


def _several(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
