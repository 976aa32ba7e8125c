"""What shows that a spawned process runs a model."""

from collections.abc import Callable

from mlx import nn


def sign_of_a_run() -> tuple[type, str, Callable[..., bool]]:
    """A module's weight is read. Each class has its own `__call__`, so that cannot be watched."""
    return nn.Module, "__getattr__", lambda module, name: name == "weight"
