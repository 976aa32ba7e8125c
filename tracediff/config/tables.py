"""Reads TOML values as people write them, and refuses those that could mean two things."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tracediff.errors import TracediffError, unknown
from tracediff.text import dotted

_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def table(value: Any, what: str, keys: Iterable[str] | None = None) -> dict[str, Any]:
    """A table whose keys, if `keys` limits them, are matched whatever their case."""
    if not isinstance(value, Mapping):
        raise TracediffError(f"{what} must be a table of keys and values, not {value!r}.")
    if keys is None:
        return dict(value)
    known = list(keys)
    result: dict[str, Any] = {}
    for key, item in value.items():
        name = spelling(key)
        if name not in known:
            raise unknown(f"key in {what}:", key, known)
        if name in result:
            raise TracediffError(f"{what} gives {name} twice. Keep one.")
        result[name] = item
    return result


def spelling(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def nested(values: Mapping[str, Any], name: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """The plain values of a table and of each one inside it, under their dotted names.

    TOML reads an unquoted `model.layers.0` as three tables, where a name was meant.
    """
    inner = {key: value for key, value in values.items() if isinstance(value, Mapping)}
    yield name, {key: value for key, value in values.items() if key not in inner}
    for key, value in inner.items():
        yield from nested(value, dotted(name, key))


def as_list(value: Any) -> list[Any]:
    """A list, where the user may have written its only item alone."""
    return list(value) if isinstance(value, list | tuple) else [value]


def number(value: Any, what: str) -> float:
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not 0 <= result < math.inf:
        raise TracediffError(f"{what} must be a number from 0 up, such as 1e-5, not {value!r}.")
    return result


def whole_number(value: Any, what: str) -> int:
    digits = str(value).strip().removesuffix(".0")
    if not (digits.isdecimal() and len(digits) < 19):
        raise TracediffError(f"{what} must be a whole number from 0 up, not {value!r}.")
    return int(digits)


def flag(value: Any, what: str) -> bool:
    if (result := _FLAGS.get(str(value).strip().lower())) is None:
        raise TracediffError(f"{what} must be true or false, not {value!r}.")
    return result


def text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise TracediffError(f"{what} must be text in quotes, not {value!r}.")
    if not value.strip():
        raise TracediffError(f"{what} is empty. Give a name or a pattern.")
    return value
