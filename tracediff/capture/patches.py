"""Changes to other people's modules and classes that are all undone at the end."""

import sys
import sysconfig
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import wraps
from types import ModuleType
from typing import Any

_MISSING = object()
_LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


class Patches:
    def __init__(self) -> None:
        self.active = True
        self._undo = ExitStack()

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.callback(action)

    def undo(self) -> None:
        self.active = False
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
        """Replace a function or method by `around(original, *args, **kwargs)`.

        A module's function is also replaced wherever it was imported by name.
        """
        if isinstance(owner, ModuleType):
            self.wrap_functions(owner, [name], around)
        else:
            self.set(owner, name, self._wrapper(getattr(owner, name), around))

    def wrap_functions(
        self, module: ModuleType, names: Collection[str], around: Callable[..., Any]
    ) -> None:
        """`wrap` for many of a module's functions, with one search for where they were imported."""
        originals = [getattr(module, name) for name in names]
        wrappers = [self._wrapper(original, around) for original in originals]
        _rebind(names, originals, wrappers)
        self.on_undo(lambda: _rebind(names, wrappers, originals))

    def _wrapper(
        self, original: Callable[..., Any], around: Callable[..., Any]
    ) -> Callable[..., Any]:
        @wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self.active:
                return around(original, *args, **kwargs)
            return original(*args, **kwargs)

        return wrapper


def _assign(owner: Any, name: str, value: object) -> None:
    # Some libraries guard their classes with a metaclass.
    base: Any = type if isinstance(owner, type) else object
    if value is _MISSING:
        base.__delattr__(owner, name)
    else:
        base.__setattr__(owner, name, value)


def _rebind(names: Collection[str], old: Sequence[object], new: Sequence[object]) -> None:
    replacements = dict(zip(map(id, old), new, strict=True))
    usual_names = set(names)
    for key, module in list(sys.modules.items()):
        # Not getattr, which would wake modules that import lazily.
        if issubclass(type(module), ModuleType):
            namespace = object.__getattribute__(module, "__dict__")
            # Only the program's own modules are searched for `import ... as`, which is slow.
            is_library = str(namespace.get("__file__", _LIBRARIES[0])).startswith(_LIBRARIES)
            is_own = key == "__main__" or not is_library
            for name in list(namespace) if is_own else namespace.keys() & usual_names:
                if id(namespace[name]) in replacements:
                    namespace[name] = replacements[id(namespace[name])]
