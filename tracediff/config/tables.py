"""Reads TOML values as people write them, and refuses those that could mean two things."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from tracediff.errors import TracediffError, unknown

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
        name = str(key).strip().lower().replace("-", "_")
        if name not in known:
            raise unknown(f"key in {what}:", key, known)
        if name in result:
            raise TracediffError(f"{what} gives {name} twice. Keep one.")
        result[name] = item
    return result


def several(value: Any) -> list[Any]:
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


def flag(value: Any, what: str) -> bool:
    if (result := _FLAGS.get(str(value).strip().lower())) is None:
        raise TracediffError(f"{what} must be true or false, not {value!r}.")
    return result


def text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise TracediffError(f"{what} must be text in quotes, not {value!r}.")
    return value
