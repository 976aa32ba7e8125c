"""`tracediff.kernel`: a stand-in for any callable, whose calls a recording sees."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Any, TypeVar, cast, overload

from tracediff.capture import api
from tracediff.errors import TracediffError

_Function = TypeVar("_Function")
_INNER_FUNCTIONS = ("func", "fn")
"""Where NKI, functools.partial and Triton keep the function that they launch."""


@dataclass(frozen=True, eq=False)
class Launch:
    """What is recorded about a kernel's call, besides its tensors."""

    name: str
    function: Any
    """The callable whose signature names the arguments."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """How it was launched, such as its grid."""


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


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", None) or getattr(innermost(function), "__name__", None)
    return cast(str, name or type(function).__name__).strip("<>")


def innermost(function: Any) -> Any:
    """The plain function inside launchers and autotuners."""
    for name in _INNER_FUNCTIONS:
        if callable(inner := getattr(function, name, None)) or hasattr(inner, "fn"):
            return innermost(inner) if inner is not function else function
    return function
