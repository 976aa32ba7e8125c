"""`tracediff.kernel`: a stand-in for any callable, whose calls a recording sees."""

import inspect
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, TypeVar, overload

from tracediff.capture import api
from tracediff.capture.launch import GRID, Launch, name_of
from tracediff.errors import TracediffError

_Function = TypeVar("_Function")


@overload
def kernel(function: _Function, *, name: str | None = None) -> _Function: ...
@overload
def kernel(*, name: str) -> Callable[[_Function], _Function]: ...
def kernel(function: Any = None, *, name: str | None = None) -> Any:
    """Record the arguments and results of `function(...)` and of `function[grid](...)`.

    Outside a recording it only passes them on.
    """
    if function is None and name is not None:
        return partial(kernel, name=name)
    if isinstance(function, str) or not (callable(function) or hasattr(function, "__getitem__")):
        raise TracediffError(
            f"tracediff.kernel takes something to call, not a {type(function).__name__}. "
            "Write kernel(function), or kernel(function, name=...)."
        )
    return Kernel(function, Launch(str(name or name_of(function)), function))


def unlaunched(function: Any) -> tuple[Any, Any]:
    """The plain kernel behind `kernel` or `kernel[grid]`, and that grid if there is one."""
    if isinstance(function, Kernel):
        return function.launch.function, function.launch.facts.get(GRID)
    # Triton's `kernel[grid]` is a closure over the two.
    held = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
    is_launch = held.keys() == {"self", GRID} and hasattr(held["self"], "__getitem__")
    return (held["self"], held[GRID]) if is_launch else (function, None)


class Kernel:
    def __init__(self, target: Any, launch: Launch) -> None:
        self.__wrapped__ = target
        self.launch = launch

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (session := api.active) is None:
            return self.__wrapped__(*args, **kwargs)
        return session.kernels.run(self.launch, self.__wrapped__, args, kwargs)

    def __getitem__(self, grid: Any) -> "Kernel":
        launch = self.launch
        facts = {**launch.facts, GRID: grid}
        return Kernel(self.__wrapped__[grid], Launch(launch.name, launch.function, facts))

    def __get__(self, owner: Any, _type: type | None = None) -> Any:
        is_method = owner is not None and hasattr(type(self.__wrapped__), "__get__")
        return MethodType(self, owner) if is_method else self

    def __getattr__(self, name: str) -> Any:
        if name == "__wrapped__":  # As when it is copied, before it has been filled in.
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return f"tracediff.kernel({self.__wrapped__!r})"
