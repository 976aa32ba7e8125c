"""Finds the model whose method is running, when no hook saw that method begin.

`model.forward(x)` and `model.generate(x)` bypass the hook on `model(x)`. Without this, the
modules inside would lose their names and the model its inputs and results.
"""

import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from tracediff.capture.calls.describe import frames
from tracediff.capture.calls.models import walk
from tracediff.capture.hooks.guard import Guard
from tracediff.capture.recorder import Modules


def running_owners(kind: Modules, module: Any) -> Iterator[tuple[Any, FrameType]]:
    """The running methods of models that contain `module`, outermost first."""
    for frame in reversed(list(frames())):
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if not kind.is_module(owner) or (owner := kind.unwrapped(owner)) is module:
                continue
            if any(inner is module for _, inner in walk(kind, owner)):
                yield owner, frame


def is_forward(kind: Modules, owner: Any, frame: FrameType) -> bool:
    return getattr(inspect.unwrap(kind.forward(owner)), "__code__", None) is frame.f_code


def untouched_arguments(frame: FrameType) -> dict[str, Any]:
    """A running method's arguments, less those that it has assigned to since."""
    code = frame.f_code
    assigned: set[str] = set()
    for instruction in dis.get_instructions(code):
        if instruction.opname.startswith("STORE_FAST") and instruction.offset < frame.f_lasti:
            target = instruction.argval
            assigned.update(target if isinstance(target, tuple) else [target])
    names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    return {name: frame.f_locals.get(name) for name in names if name not in assigned}


def can_watch_returns() -> bool:
    """False while a profiler holds the only slot for that."""
    return sys.getprofile() is None


def on_return(frame: FrameType, receive: Callable[[Any], None], guard: Guard) -> None:
    """Pass a running function's result to `receive`: None, if it raises."""

    def profile(current: FrameType, event: str, result: Any) -> None:
        if current is frame and event == "return":
            sys.setprofile(None)
            with guard:
                receive(result)

    sys.setprofile(profile)
