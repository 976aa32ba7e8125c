"""Finds the tensors inside arguments and results, and puts others in their place."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from types import ModuleType, NoneType
from typing import Any

from tracediff.capture.objects import is_a, items_of
from tracediff.capture.operations.node import Node
from tracediff.text import dotted
from tracediff.trace.model import Role

_MAX_NESTING = 12
_EMPTY = frozenset({NoneType, bool, int, float, str})
_CACHE = re.compile("cache|past_key", re.IGNORECASE)


@dataclass(frozen=True)
class Leaf:
    """A tensor among a call's arguments or results."""

    slot: str
    value: Any
    cached: bool = False
    is_plain: bool = False
    """Whether the program had it as Python's own numbers or text."""
    node: Node | None = None
    is_named: bool = True
    """Whether its slot is a name that a reader would know, unlike that of a graph's edge."""

    def made_by(self, node: Node | None) -> "Leaf":
        return Leaf(self.slot, self.value, self.cached, self.is_plain, node, self.is_named)


# Each step makes these for all of a model, and a frozen one takes four times as long to make.
@dataclass(slots=True, unsafe_hash=True)
class Weight:
    """A parameter or buffer, or a value that belongs to one, such as its gradient."""

    root: str
    name: str
    value: Any
    role: Role = Role.PARAMETER
    slot: str = ""
    node: Node | None = None

    def made_by(self, node: Node | None) -> "Weight":
        return Weight(self.root, self.name, self.value, self.role, self.slot, node)


def find_leaves(
    value: Any,
    is_tensor: Callable[[object], bool],
    *,
    is_module: Callable[[object], bool] = lambda _: False,
    contents: Callable[[Any], Mapping[str, Any]] | None = None,
) -> list[Leaf]:
    """Search containers and dataclasses, and the public `contents` of other objects."""

    found: list[Leaf] = []

    def search(value: Any, slot: str, cached: bool, within: tuple[int, ...]) -> None:
        if is_tensor(value):
            found.append(Leaf(slot, value, cached))
        elif type(value) in _EMPTY:
            return
        elif not (is_module(value) or id(value) in within or len(within) > _MAX_NESTING):
            cached, within = cached or names_cache(type(value).__name__), (*within, id(value))
            for key, item in _items(value, contents):
                search(item, dotted(slot, key), cached or names_cache(str(key)), within)

    search(value, "", False, ())
    # The function refers to itself, and would keep the tensors until the next collection.
    leaves, found = found, []
    return leaves


def replace_leaves(value: Any, replacements: Mapping[int, Any], nesting: int = 0) -> Any:
    """Copy the containers that hold a tensor whose id is a key of `replacements`."""
    if id(value) in replacements:
        return replacements[id(value)]
    items = dict(_items(value, None)) if nesting <= _MAX_NESTING else {}
    rebuilt = {key: replace_leaves(item, replacements, nesting + 1) for key, item in items.items()}
    changed = {key: item for key, item in rebuilt.items() if item is not items[key]}
    if not changed:
        return value
    if isinstance(value, tuple):
        return getattr(type(value), "_make", type(value))(list(rebuilt.values()))
    duplicate = copy.copy(value)
    for key, item in changed.items():
        if isinstance(value, list | Mapping):
            duplicate[key] = item
        else:
            object.__setattr__(duplicate, key, item)
    return duplicate


@lru_cache(maxsize=4096)
def names_cache(name: str) -> bool:
    return bool(_CACHE.search(name))


def _items(
    value: Any, contents: Callable[[Any], Mapping[str, Any]] | None
) -> Iterable[tuple[Any, Any]]:
    if (items := items_of(value)) is not None:
        return items
    if contents is None or callable(value) or is_a(value, ModuleType | Enum):
        return ()
    return [(name, item) for name, item in contents(value).items() if not name.startswith("_")]
