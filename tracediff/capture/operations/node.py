"""An operation in a running program. It lives only as long as some tensor descends from it."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from tracediff.trace.dtypes import Array
from tracediff.trace.model import Settings
from tracediff.trace.operation_names import NUMPY
from tracediff.trace.operations import sample_index

_Fact = TypeVar("_Fact")


class NodePosition(NamedTuple):
    """A node of a graph, which has no source to be read from."""

    file: str
    number: int
    text: str


Position = tuple[str, int] | NodePosition
"""A file and a line."""


@dataclass(eq=False, slots=True)
class Node:
    name: str
    operands: "Sequence[Node | None]"
    """None stands for what was let go, so that no chain grows without end."""
    scalars: Settings = field(default_factory=dict)
    positions: Sequence[Position] = ()
    shape: tuple[int, ...] = ()
    dtype: str = ""
    sample: Any = None
    depth: int = 0
    """The longest chain of unsent operations behind it."""
    follows_model: bool = False
    """Whether it is, or descends from, the output of a model."""
    is_left_out: bool | None = None
    """Whether a filter keeps its values out of the trace. If None, its operands decide."""
    number: int = field(default_factory=count().__next__)
    is_sent: bool = False
    id: int | None = None
    """Its place in the trace. Compiled code writes it anew at each run."""


def unwatched_node(
    array: Array, outputs: Sequence[Node], lines: Sequence[Position], *, may_count: bool
) -> Node:
    """All the work between some outputs of a model and a value, as one operation."""
    operands = list(outputs)
    if may_count:  # Which choices is not known, so one is taken for each row of an output.
        shape = outputs[-1].shape[:-1]
        sample = np.ones(shape, bool)[sample_index(shape)]
        operands.append(Node(NUMPY, outputs, {}, lines, shape, "bool", sample))
    sample = np.array(array[sample_index(array.shape)])
    return Node(NUMPY, operands, {}, lines, array.shape, array.dtype.name, sample)


class ByIdentity(Generic[_Fact]):
    """A fact about each live tensor. Tensors compare by value, so they are known by identity."""

    def __init__(self) -> None:
        self._facts: dict[int, tuple[weakref.ref[Any], _Fact]] = {}

    def __len__(self) -> int:
        return len(self._facts)

    def get(self, tensor: object) -> _Fact | None:
        known = self._facts.get(id(tensor))
        return known[1] if known and known[0]() is tensor else None

    def set(self, tensor: object, fact: _Fact) -> None:
        key, facts = id(tensor), self._facts
        facts[key] = weakref.ref(tensor, lambda _: facts.pop(key, None)), fact

    def forget(self, tensor: object) -> None:
        self._facts.pop(id(tensor), None)

    def clear(self) -> None:
        self._facts.clear()


Makers = ByIdentity[Node]
"""The node of each live tensor."""
