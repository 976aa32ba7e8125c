"""Ways to plant a fault in a PyTorch or MLX model, a linen class or a script."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from benchmarks.faults.model import Plant
from benchmarks.ports.port import edit, replaced


def code(path: str, old: str, new: str) -> Plant:
    """Edit the source of one module."""
    return lambda model: edit(_at(model, path), old, new)


def value(path: str, change: Callable[[Any], Any]) -> Plant:
    """Change one attribute: a setting, a weight or a whole module."""
    owner, _, name = path.rpartition(".")
    return lambda model: setattr(_at(model, owner), name, change(_at(model, path)))


def around(path: str, replacement: Callable[..., Any]) -> Plant:
    """Have one MLX module run `replacement(correct, module, *args)`."""

    def plant(model: Any) -> None:
        module = _at(model, path)
        correct = type(module).__call__

        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            return replacement(lambda *a: correct(self, *a, **kwargs), self, *args)

        cls = type(type(module).__name__, (type(module),), {"__call__": call})
        object.__setattr__(module, "__class__", cls)

    return plant


def together(*plants: Plant) -> Plant:
    def plant(model: Any) -> None:
        for each in plants:
            each(model)

    return plant


def text(*old_and_new: str) -> Plant:
    """Edit a script."""
    edits = list(zip(old_and_new[::2], old_and_new[1::2], strict=True))
    return lambda source: reduce(lambda current, e: replaced(current, *e), edits, source)


def _at(model: Any, path: str) -> Any:
    words = path.split(".") if path else []
    return reduce(
        lambda m, word: m[int(word)] if word.isdigit() else getattr(m, word), words, model
    )
