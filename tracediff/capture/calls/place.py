"""Where a call stands in its model."""

from collections.abc import Sequence
from dataclasses import dataclass

from tracediff.capture.calls.models import ModuleTree
from tracediff.capture.tensors.leaves import Weight


@dataclass(frozen=True)
class Place:
    """Where a module stands in its model, and the weights that this call is the first to use."""

    root: str
    path: str
    weights: Sequence[Weight]
    tree: ModuleTree | None = None
