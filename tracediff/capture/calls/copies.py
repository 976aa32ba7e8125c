"""Recognises a module that a transformation has rebuilt, such as a checkpointed layer."""

from collections import Counter
from typing import Any

from tracediff.capture.calls.direct_calls import running_owners
from tracediff.capture.calls.models import walk, weights_in
from tracediff.capture.recorder import Modules


def original_of(kind: Modules, copy: Any, caller: Any, turns: Counter[int]) -> Any | None:
    """The module in `caller` that `copy` was made from. `turns` counts the calls of each so far."""
    inside = dict(walk(kind, caller))
    for owner, _ in running_owners(kind, copy):
        if type(owner) is type(caller):  # The caller itself was rebuilt around its method.
            path = next(path for path, module in walk(kind, owner) if module is copy)
            return inside.get(path)
    alike = {path: module for path, module in inside.items() if path and _fits(kind, copy, module)}
    depth = min((path.count(".") for path in alike), default=0)
    nearest = [module for path, module in alike.items() if path.count(".") == depth]
    # Layers of one kind are taken to run in the order in which they are stored.
    return min(nearest, key=lambda module: turns[id(module)], default=None)


def _fits(kind: Modules, copy: Any, original: Any) -> bool:
    if type(copy) is not type(original):
        return False
    ours, theirs = (
        {w.name: w.value.shape for w in weights_in(kind, m, "")} for m in (copy, original)
    )
    # A loop over stacked layers takes the leading axes off.
    return ours.keys() == theirs.keys() and all(
        shape == theirs[name][len(theirs[name]) - len(shape) :] for name, shape in ours.items()
    )
