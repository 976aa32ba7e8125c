"""A way to build a model, with guesses at what it takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

BATCH = 3
_MOST_PARAMETERS = 3_000_000
_MOST_MODULES = 500

Inputs = dict[str, Any]
Build = Callable[[], Any]


@dataclass(frozen=True)
class Recipe:
    build: Build
    """It must survive pickling, since a side in a new process calls it too."""
    guesses: Sequence[Inputs]
    """Keyword arguments for the model. The first that it accepts are used."""
    has_own_weights: bool = False
    """Whether the weights come from a checkpoint that another framework reads too."""


def check_size(build: Build) -> None:
    """Raises if the model is too large to be quick, without allocating its weights."""
    with torch.device("meta"):
        model = build()
    parameters = sum(weight.numel() for weight in model.parameters())
    modules = len(list(model.modules()))
    if parameters > _MOST_PARAMETERS or modules > _MOST_MODULES:
        raise ValueError(f"it still has {parameters:,} parameters in {modules} modules")
