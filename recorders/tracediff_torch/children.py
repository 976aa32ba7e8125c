"""What shows that a spawned process runs a model."""

from collections.abc import Callable

from torch import nn


def sign_of_a_run() -> tuple[type, str, Callable[..., bool]]:
    """A module with parameters is called. A data loader's transforms have none."""
    return nn.Module, "__call__", lambda module, *_: next(module.parameters(), None) is not None
