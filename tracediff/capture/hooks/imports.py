"""Runs a hook as soon as a module has been imported, without importing it ourselves."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatcher(MetaPathFinder):
    def __init__(self) -> None:
        self._waiting: dict[str, list[Callable[[], None]]] = {}
        sys.meta_path.insert(0, self)

    def when_imported(self, module: str, hook: Callable[[], None]) -> None:
        self._waiting.setdefault(module, []).append(hook)

    def stop(self) -> None:
        self._waiting.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._waiting:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _NotifyingLoader(spec, spec.loader, lambda: self._imported(name))
        return spec

    def _imported(self, name: str) -> None:
        for hook in self._waiting.pop(name, ()):
            hook()


class _NotifyingLoader(Loader):
    def __init__(self, spec: ModuleSpec, loader: Loader, notify: Callable[[], None]) -> None:
        self._spec = spec
        self._loader = loader
        self._notify = notify

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._notify()
