"""Takes a program's value apart into named arrays, whatever containers and objects hold them."""

import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from tracediff.capture.calls.describe import is_of_framework
from tracediff.capture.hooks.patches import LIBRARIES
from tracediff.capture.objects import attributes_of, elements_of, is_a, items_of
from tracediff.capture.results.text import digest, words_in
from tracediff.capture.tensors.leaves import Weight
from tracediff.text import dotted
from tracediff.trace.dtypes import Array
from tracediff.trace.model import WORDS

_DEEPEST = 8
_PLAIN_WORD = re.compile(r"\d{0,6}|[^\W\d]{1,24}(\d{1,4}[^\W\d]{0,4})?")
_NUMBERS = (bool, int, float)


@dataclass(frozen=True)
class Contents:
    """Finds the tensors, numbers and text in a value. It runs none of the value's code."""

    is_tensor: Callable[[object], bool]
    read: Callable[[Any], Array | None]
    """A tensor's values, if it has any."""
    weights_of: Callable[[Any], Sequence[Weight] | None]
    """A module's weights. None for any other object."""

    def of(
        self, value: Any, path: str = "", within: tuple[int, ...] = ()
    ) -> Iterator[tuple[str, Any]]:
        """Each tensor or NumPy array, with its path."""
        if self.is_tensor(value):
            yield path, value
        elif type(value) in _NUMBERS:
            yield from self._of_sequence([value], path, within, shape=())
        elif is_a(value, str):
            yield dotted(path, WORDS), words_in([value])
        elif id(value) not in within and len(within) < _DEEPEST:
            yield from self._inside(value, path, (*within, id(value)))

    def _inside(self, value: Any, path: str, within: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
        if (weights := self.weights_of(value)) is not None:
            yield from ((dotted(path, weight.name), weight.value) for weight in weights)
        elif (elements := _elements(value)) is not None:
            is_record = is_a(value, tuple) and not all(type(x) in _NUMBERS for x in elements)
            of = self._of_items(enumerate(elements), path, within) if is_record else None
            yield from of or self._of_sequence(elements, path, within)
        else:
            yield from self._of_items(_fields(value).items(), path, within)

    def _of_items(
        self, items: Iterable[tuple[Any, Any]], path: str, within: tuple[int, ...]
    ) -> Iterator[tuple[str, Any]]:
        for key, item in items:
            yield from self.of(item, dotted(path, safe_name(str(key))), within)

    def _of_sequence(
        self, items: list[Any], path: str, within: tuple[int, ...], shape: tuple[()] | None = None
    ) -> Iterator[tuple[str, Any]]:
        """Like items become one array, so that it does not matter how they were batched."""
        if not items:
            yield path, np.zeros(0)
        elif (numbers := _as_numbers(items)) is not None:
            yield path, numbers if shape is None else numbers.reshape(shape)
        elif all(is_a(item, str) for item in items):
            yield dotted(path, WORDS), words_in(items)
        elif (
            all(self.is_tensor(x) or type(x) in _NUMBERS for x in items)
            and (joined := self._joined(items)) is not None
        ):
            yield path, joined
        elif all(type(item) is list for item in items):
            yield from self.of([x for item in items for x in item], path, within)
        elif columns := _columns(items):
            yield from self._of_items(columns.items(), path, within)
        else:
            yield from self._of_items(enumerate(items), path, within)

    def _joined(self, items: Sequence[Any]) -> Array | None:
        arrays = [self.read(x) if self.is_tensor(x) else np.array(x) for x in items]
        rows = [np.atleast_1d(array) for array in arrays if array is not None]
        if len(rows) < len(items) or len({row.shape[1:] for row in rows}) > 1:
            return None
        with suppress(TypeError):  # Some narrow floats join with no other type.
            return np.concatenate(rows)
        return None


def safe_name(key: str) -> str:
    """A key or a file's name if it is made of plain words. Any other may be a secret."""
    is_plain = all(map(_PLAIN_WORD.fullmatch, re.split(r"[./_@-]", key)))
    return key if is_plain else f"<text {digest(key):04x}>"


def _elements(value: Any) -> list[Any] | None:
    if type(value) is deque:
        return list(value)
    if type(value) is np.ndarray and value.ndim:  # Of text or of objects.
        return list(value.tolist())
    if type(value) is set and {*map(type, value)} in ({int}, {str}):
        return sorted(value)
    return None if hasattr(type(value), "_fields") else elements_of(value)


def _fields(value: Any) -> Mapping[Any, Any]:
    """Of a mapping, a dataclass or an object of the program's own. No optimizer's state has any."""
    kind = type(value)
    if is_of_framework(kind.__module__) and hasattr(kind, "_fields"):
        return {}
    if (items := items_of(value)) is not None:
        return dict(items)
    file = vars(sys.modules.get(kind.__module__, sys)).get("__file__")
    is_own = kind.__module__ == "__main__" or not str(file or LIBRARIES[0]).startswith(LIBRARIES)
    is_data = (is_own and not is_of_framework(kind.__module__)) or kind is SimpleNamespace
    return attributes_of(value) if is_data and not is_a(value, type) else {}


def _as_numbers(items: list[Any]) -> Array | None:
    """Python's numbers, or rectangular lists of them."""
    level = items
    while level and all(type(item) is list for item in level):
        if len(set(map(len, level))) > 1:
            return None
        level = [x for item in level for x in item]
    if not set(map(type, level)) <= set(_NUMBERS):
        return None
    array = np.array(items)
    return None if array.dtype.kind == "O" else array


def _columns(records: Sequence[Any]) -> Mapping[Any, list[Any]]:
    """Records with the same fields, as a list for each field. Empty for any other items."""
    rows = [dict(enumerate(x)) if type(x) is tuple else _fields(x) for x in records]
    if any(row.keys() != rows[0].keys() for row in rows):
        return {}
    return {key: [row[key] for row in rows] for key in rows[0]}
