"""A model that is ready to run, and a way to plant a fault in its code."""

import inspect
import linecache
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tracediff


@dataclass
class Port:
    model: Any
    run: Callable[[], object]

    def record(self, path: Path, **options: Any) -> Path:
        with tracediff.record(path, force=True, **options):
            self.run()
        return path


def edited(cls: type, old: str, new: str) -> type:
    """A class like `cls`, with one piece of its source replaced."""
    source = replaced(textwrap.dedent(inspect.getsource(cls)), old, new)
    edited_class: type = executed(source, dict(vars(sys.modules[cls.__module__])))[cls.__name__]
    return edited_class


def edit(module: Any, old: str, new: str) -> None:
    """Change the code of one module, and of no other of its class."""
    object.__setattr__(module, "__class__", edited(type(module), old, new))


def replaced(source: str, old: str, new: str) -> str:
    if old not in source:
        raise ValueError(f"the source has no {old!r} to replace")
    return source.replace(old, new, 1)


def executed(source: str, namespace: dict[str, Any]) -> dict[str, Any]:
    # Known to linecache, so that the result can be edited again.
    name = f"<edited {len(linecache.cache)}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    exec(compile(source, name, "exec"), namespace)
    return namespace
