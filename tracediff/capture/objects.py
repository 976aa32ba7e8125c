"""Looks at a program's objects without running any of their code.

A property may raise, a mapping may load from disk, and even `isinstance` asks an object for its
`__class__`. So these go by an object's real type, and read only what it stores.
"""

import dataclasses
import gc
import math
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from types import GetSetDescriptorType, MappingProxyType, MemberDescriptorType
from typing import Any

_PLAIN_KEYS = (str, int, float, bytes, tuple, Enum)


def is_a(value: object, kind: Any) -> bool:
    """`isinstance`, going by the value's real type."""
    return issubclass(type(value), kind)


def attributes_of(value: Any) -> Mapping[str, Any]:
    """What an object stores in its `__dict__` and its slots."""
    found: dict[str, Any] = {}
    kind: type = type(value)
    for name, descriptor in _storage(kind).items():
        with suppress(AttributeError):  # An empty slot.
            held = descriptor.__get__(value)
            found |= held if name == "__dict__" else {name: held}
    return found


def elements_of(value: Any, most: float = math.inf) -> list[Any] | None:
    """Those of a list or tuple. None for any other object, or if there are more than `most`."""
    base: Any = list if is_a(value, list) else tuple
    return list(base.__iter__(value)) if is_a(value, base) and base.__len__(value) <= most else None


def items_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The keys and items of a mapping, list, tuple or dataclass. None for any other object."""
    kind = type(value)
    if issubclass(kind, Mapping):
        items = enumerate(_stored_items(value))
        return [(key if is_a(key, _PLAIN_KEYS) else n, item) for n, (key, item) in items]
    if (elements := elements_of(value)) is not None:
        return zip(getattr(kind, "_fields", range(len(elements))), elements, strict=True)
    if dataclasses.is_dataclass(kind) and not callable(value):
        stored = attributes_of(value)
        return [(field.name, stored.get(field.name)) for field in dataclasses.fields(kind)]
    return None


def _stored_items(mapping: Any) -> Iterable[tuple[Any, Any]]:
    """A mapping that is no dict keeps its items in dicts, or else as its attributes."""
    if is_a(mapping, dict):
        return list((OrderedDict if is_a(mapping, OrderedDict) else dict).items(mapping))
    if type(mapping) is MappingProxyType:
        return _stored_items(*gc.get_referents(mapping))
    stored = attributes_of(mapping)
    inner = [item for item in stored.values() if is_a(item, dict)]
    if inner:
        return [item for one in inner for item in _stored_items(one)]
    return [(name, item) for name, item in stored.items() if not name.startswith("_")]


@lru_cache(maxsize=4096)
def _storage(kind: type) -> Mapping[str, Any]:
    """The descriptors, written in C, through which a type's objects reach what they store."""
    return {
        name: member
        for base in reversed(kind.__mro__)
        for name, member in vars(base).items()
        if type(member) in (GetSetDescriptorType, MemberDescriptorType)
        and (name == "__dict__" or ("__slots__" in vars(base) and name != "__weakref__"))
    }
