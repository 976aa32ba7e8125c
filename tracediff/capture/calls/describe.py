"""Describes a call in plain data: its settings, its arguments' names and where it was made."""

import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from numbers import Integral, Real
from types import FrameType
from typing import Any

from tracediff.trace.model import Setting

_LONGEST_LIST = 8
_PLUMBING = ("tracediff", "torch", "mlx", "jax", "flax", "equinox", "jaxtyping", "contextlib")


def simple_settings(attributes: Mapping[str, Any], prefix: str = "") -> dict[str, Setting]:
    """The public attributes that are numbers, flags, text, or short lists of those."""
    public = ((name, value) for name, value in attributes.items() if not name.startswith("_"))
    settings = {prefix + name: _simple(value) for name, value in public}
    return {name: value for name, value in settings.items() if value is not None}


def labels(given: Mapping[str, Any]) -> dict[str, Setting]:
    """Every value counts, so one that is not simple is spelt out."""
    spelt = {name: getattr(value, "__name__", str(value)) for name, value in given.items()}
    return spelt | simple_settings(given)


def _simple(value: Any) -> Setting:
    if isinstance(value, bool):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, str):
        return str(value)
    if isinstance(value, list | tuple) and 0 < len(value) <= _LONGEST_LIST:
        items = [_simple(item) for item in value]
        return None if any(item is None for item in items) else items
    return None


def named_arguments(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    is_method: bool = True,
) -> dict[str, Any]:
    """The arguments under the names and in the order of the signature, however they were passed."""
    find = _remembered_names if inspect.isfunction(function) else _parameter_names
    positional, keywords = find(function, is_method)
    names = [*positional, *map(str, range(len(positional), len(args)))]
    given = dict(zip(names, args, strict=False)) | dict(kwargs)
    return {name: given[name] for name in (*names, *keywords, *given) if name in given}


def _parameter_names(function: Callable[..., Any], is_method: bool) -> tuple[list[str], list[str]]:
    try:
        parameters = list(inspect.signature(function).parameters.values())[is_method:]
    except (TypeError, ValueError, AttributeError):
        return [], []
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return positional, [p.name for p in parameters if p.kind == p.KEYWORD_ONLY]


_remembered_names = lru_cache(maxsize=4096)(_parameter_names)


def frames() -> Iterator[FrameType]:
    """The running functions, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def program_frames() -> Iterator[FrameType]:
    """The running functions of the program itself, innermost first."""
    for frame in frames():
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _PLUMBING and not package.startswith("tracediff_"):
            yield frame


def calling_line() -> str:
    return next((f"{f.f_code.co_filename}:{f.f_lineno}" for f in program_frames()), "")
