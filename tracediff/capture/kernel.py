"""`tracediff.kernel`: a stand-in for any callable, whose calls a recording sees."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, TypeVar, overload

from tracediff.capture import api
from tracediff.capture.launch import Launch, name_of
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


class Kernel:
    def __init__(self, target: Any, launch: Launch) -> None:
        self.__wrapped__ = target
        self._launch = launch

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (session := api.active) is None:
            return self.__wrapped__(*args, **kwargs)
        return session.kernels.run(self._launch, self.__wrapped__, args, kwargs)

    def __getitem__(self, grid: Any) -> "Kernel":
        launch = self._launch
        facts = {**launch.facts, "grid": grid}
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
