"""What one example says about a kernel's arguments: their names, kinds and shared sizes."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np

from tracediff.capture.arrays import Arrays
from tracediff.capture.calls.describe import named_arguments
from tracediff.capture.launch import innermost
from tracediff.capture.tensors.leaves import find_leaves, replace_leaves
from tracediff.errors import TracediffError, unknown
from tracediff.kernels.frameworks import framework_of
from tracediff.text import dotted
from tracediff.trace.dtypes import Array, dtype_named

Sizes = Mapping[int, int]
"""For a size of the example, what it is in a case. All the axes that have it change together."""
_AXIS = re.compile(r"(.+)\.shape\[(-?\d+)\]")


class Kind(Enum):
    """What a case may do to an argument's values."""

    DATA = auto()
    """Floats, which are drawn anew."""
    PATTERN = auto()
    """A mask, codes or a lone number, which is only stretched to fit."""
    INDICES = auto()
    """Integers that may point into an axis, and so are also kept within it."""
    BUFFER = auto()
    """Room for a result."""


@dataclass(frozen=True, eq=False)
class Argument:
    """One tensor of the example."""

    slot: str
    """Its name in a trace."""
    given: Any
    values: Array
    kind: Kind
    has_gradient: bool

    @property
    def name(self) -> str:
        return _spelt(self.slot)

    @property
    def is_float(self) -> bool:
        return dtype_named(self.values.dtype.name).kind == "float"

    @cached_property
    def is_constant(self) -> bool:
        return bool((self.values == self.values.flat[0]).all())


@dataclass(frozen=True, eq=False)
class Example:
    """A kernel's positional arguments, and the tensors among them or inside them."""

    given: Sequence[Any]
    names: Sequence[str]
    arguments: Sequence[Argument]
    framework: Arrays

    @classmethod
    def of(cls, function: Callable[..., Any], given: Sequence[Any]) -> "Example":
        named = named_arguments(innermost(function), given, {}, is_method=False)
        found: dict[int, Argument] = {}
        for name, value in named.items():
            for leaf in find_leaves(value, lambda item: framework_of(item) is not None):
                found.setdefault(id(leaf.value), _argument(dotted(name, leaf.slot), leaf.value))
        if not found:
            raise TracediffError(
                "the example holds no tensor. Give the kernel's arguments after the kernel."
            )
        arguments = list(found.values())
        framework = framework_of(arguments[0].given)
        assert framework is not None
        return cls(given, list(map(_spelt, named)), arguments, framework)

    def changed(self, changes: Mapping[Argument, Mapping[str, Any]]) -> "Example":
        """With other fields in some of its arguments."""
        return replace(self, arguments=[replace(x, **changes.get(x, {})) for x in self.arguments])

    @cached_property
    def inputs(self) -> list[Argument]:
        return [argument for argument in self.arguments if argument.kind is not Kind.BUFFER]

    @cached_property
    def axes(self) -> dict[int, str]:
        """Each size that may change, with the name of the first axis that has it."""
        found: dict[int, str] = {}
        for argument in self.inputs:
            for axis, size in enumerate(argument.values.shape):
                if self._may_change(argument, axis):
                    found.setdefault(size, f"{argument.name}.shape[{axis}]")
        return found

    def shape_of(self, argument: Argument, sizes: Sizes) -> tuple[int, ...]:
        return tuple(
            sizes.get(size, size) if self._may_change(argument, axis) else size
            for axis, size in enumerate(argument.values.shape)
        )

    def _may_change(self, argument: Argument, axis: int) -> bool:
        """A size of 1 is taken to be broadcast, unless it is that of a batch."""
        first, own = self.inputs[0].values, argument.values
        is_batch = axis == 0 and own.ndim == first.ndim > 1 and len(first) == 1
        return own.shape[axis] > 1 or is_batch

    def filled(self, tensors: Sequence[Any], sizes: Sizes, fixed: Iterable[str]) -> list[Any]:
        """The arguments of a case, with these tensors. An integer that is a size follows it."""
        swaps = {id(x.given): tensor for x, tensor in zip(self.arguments, tensors, strict=True)}
        return [
            replace_leaves(value if name in fixed else self.following(value, sizes), swaps)
            for name, value in zip(self.names, self.given, strict=True)
        ]

    def following(self, value: Any, sizes: Sizes) -> Any:
        """One that could also be the number of an axis stays."""
        if isinstance(value, tuple | list) and value and all(type(x) is int for x in value):
            return type(value)([self.following(item, sizes) for item in value])
        if type(value) is not int or value < max(2, *(x.values.ndim for x in self.inputs)):
            return value
        counts = {x.values.size: math.prod(self.shape_of(x, sizes)) for x in self.inputs[::-1]}
        # A kernel that is told an axis's size needs no count, so a number like one is a tile's.
        is_told_sizes = any(type(x) is int and x in self.axes for x in self.given)
        return sizes.get(
            value, value if is_told_sizes or value in self.axes else counts.get(value, value)
        )

    def named(self, name: str | int) -> list[Argument]:
        """The tensors of the argument that a user's option names, or gives the position of."""
        name = self.name_of(name)
        return [x for x in self.arguments if x.name == name or x.name.startswith(f"{name}.")]

    def name_of(self, name: str | int) -> str:
        known = [*self.names, *(argument.name for argument in self.arguments)]
        if isinstance(name, int) and -len(self.names) <= name < len(self.names):
            return self.names[name]
        by_place = {f"arg{place}": own for place, own in enumerate(self.names)}
        if name in by_place and name not in known:
            return by_place[str(name)]
        if name not in known:
            raise unknown("argument", name, dict.fromkeys(known))
        return str(name)

    def size_named(self, name: str | int) -> int | None:
        """The example's size of an axis such as `x.shape[1]`. None for any other name."""
        if not (match := _AXIS.fullmatch(str(name))):
            return None
        shapes = [argument.values.shape for argument in self.named(match[1])]
        if len(shapes) != 1 or not -len(shapes[0]) <= int(match[2]) < len(shapes[0]):
            raise TracediffError(f"there is no {name}: the example's {match[1]} has no such axis.")
        return int(shapes[0][int(match[2])])


def _spelt(slot: str) -> str:
    """An argument that has only a position is `arg0`."""
    return f"arg{slot}" if slot[:1].isdigit() else slot


def _argument(name: str, tensor: Any) -> Argument:
    framework = framework_of(tensor)
    assert framework is not None
    values = np.array(framework.to_host(tensor).values(), order="C")
    if not values.size:
        raise TracediffError(f"the example's {name} is empty. Give one with some elements.")
    return Argument(name, tensor, values, _kind_of(values), framework.asks_for_gradient(tensor))


def _kind_of(values: Array) -> Kind:
    if dtype_named(values.dtype.name).kind != "float":
        return Kind.INDICES if values.dtype.kind == "i" and values.itemsize >= 4 else Kind.PATTERN
    floats = values.astype(np.float64)
    low, high = floats.min(), floats.max()
    if values.ndim == 0:
        return Kind.DATA if low in (0, 1) else Kind.PATTERN
    is_mask = values.size > 2 and low != high and ((floats == low) | (floats == high)).all()
    return Kind.PATTERN if is_mask or not np.isfinite(floats).all() else Kind.DATA
