"""Changes to other people's modules and classes that are all undone at the end."""

import sys
import sysconfig
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import WRAPPER_ASSIGNMENTS, wraps
from types import ModuleType, WrapperDescriptorType
from typing import Any, NamedTuple

from tracediff.capture.hooks.guard import Guard

_MISSING = object()
LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


class _Swap(NamedTuple):
    name: str
    old: object
    new: object


class Patches:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self.active = True
        self._undo = ExitStack()
        self._swaps: list[_Swap] = []
        self._spread = 0

    def on_undo(self, action: Callable[[], object]) -> None:
        @self._undo.callback
        def guarded() -> None:
            with self._guard:
                action()

    def undo(self) -> None:
        self.active = False
        with self._guard:
            _rebind([_Swap(name, old=new, new=old) for name, old, new in self._swaps])
        self._undo.close()

    def set(self, owner: Any, name: str, value: object) -> None:
        original = vars(owner).get(name, _MISSING)
        _assign(owner, name, value)

        def restore() -> None:
            # If the program has since put its own value there, that one stays.
            if vars(owner).get(name) is value:
                _assign(owner, name, original)

        self.on_undo(restore)

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Replace a function or method by `around(original, *args, **kwargs)`, under guard."""
        original = getattr(owner, name)
        wrapper = self.wrapper(original, around)
        if isinstance(owner, ModuleType):
            vars(owner)[name] = wrapper
            self._swaps.append(_Swap(name, original, wrapper))
        else:
            self.set(owner, name, wrapper)

    def wrapper(self, original: Any, around: Callable[..., Any]) -> Callable[..., Any]:
        """The function that `wrap` would put in the place of `original`."""

        # Some of MLX's functions have None for a name.
        @wraps(original, [x for x in WRAPPER_ASSIGNMENTS if getattr(original, x, None) is not None])
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self.active:
                return self._guard.call(around, original, *args, **kwargs)
            return original(*args, **kwargs)

        return wrapper

    def spread(self) -> None:
        """Replace the wrapped functions wherever they were imported by name.

        Searching every module is slow, so the core does it once, after the hooks are installed.
        """
        if fresh := self._swaps[self._spread :]:
            self._spread = len(self._swaps)
            _rebind(fresh)


def _assign(owner: Any, name: str, value: object) -> None:
    # Some libraries guard their classes with a metaclass.
    base: Any = next(
        cls
        for cls in type(owner).__mro__
        if isinstance(vars(cls).get("__setattr__"), WrapperDescriptorType)
    )
    if value is _MISSING:
        base.__delattr__(owner, name)
    else:
        base.__setattr__(owner, name, value)


def _rebind(swaps: Sequence[_Swap]) -> None:
    replacements = {id(swap.old): swap.new for swap in swaps}
    usual_names = {swap.name for swap in swaps}
    for key, module in list(sys.modules.items()):
        # Not getattr, which would wake modules that import lazily.
        if issubclass(type(module), ModuleType):
            namespace = object.__getattribute__(module, "__dict__")
            # Only the program's own modules are searched for `import ... as`, which is slow.
            is_library = str(namespace.get("__file__", LIBRARIES[0])).startswith(LIBRARIES)
            is_own = key == "__main__" or not is_library
            for name in list(namespace) if is_own else namespace.keys() & usual_names:
                while id(namespace[name]) in replacements:
                    namespace[name] = replacements[id(namespace[name])]
