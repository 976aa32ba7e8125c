"""Where a call stands in its model."""

from collections.abc import Sequence
from dataclasses import dataclass

from tracediff.capture.calls.models import ModuleTree
from tracediff.capture.operations.node import Position
from tracediff.capture.tensors.leaves import Weight

Origin = tuple[Position | None, Position | None]
"""The line that makes a call, and the one that returns from it."""


@dataclass(frozen=True)
class Place:
    """Where a module stands in its model, and the weights that this call is the first to use."""

    root: str
    path: str
    weights: Sequence[Weight]
    tree: ModuleTree | None = None
    origin: Origin | None = None
    """Of a plain function, which is recorded only after it has run."""
