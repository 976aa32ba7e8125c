"""Describes a call in plain data: its settings, its arguments' names and where it was made."""

import inspect
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import cache, lru_cache
from itertools import takewhile
from numbers import Integral, Real
from types import CodeType, FrameType
from typing import Any

from tracediff.capture.hooks.patches import LIBRARIES
from tracediff.capture.objects import elements_of, is_a
from tracediff.trace.model import Setting

COPIED_ROOT = "TRACEDIFF_COPIED_ROOT"
"""The environment variable that names the folder that stands for `/` in a rerun's copied files."""
_LONGEST_LIST = 8
_MOST_CALLERS = 3
_FRAMEWORKS = {
    *("torch", "mlx", "jax", "flax", "equinox", "optax", "keras", "jaxtyping", "einops"),
    *("pluggy", "_pytest", *sys.stdlib_module_names),
}


def simple_settings(attributes: Mapping[str, Any], prefix: str = "") -> dict[str, Setting]:
    """The public attributes that are numbers, flags, text, or short lists of those."""
    return {
        prefix + name: simple
        for name, value in attributes.items()
        if name[:1] != "_" and (simple := _simple(value)) is not None
    }


def labels(given: Mapping[str, Any]) -> dict[str, Setting]:
    """Every value counts, so one that is not simple is spelt out."""
    spelt = {name: getattr(value, "__name__", str(value)) for name, value in given.items()}
    return spelt | simple_settings(given)


def _simple(value: Any) -> Setting:
    if value is None or is_a(value, bool):
        return None if value is None else bool(value)
    if is_a(value, Integral):
        return int(value)
    if is_a(value, Real):
        return float(value) if math.isfinite(value) else str(value)
    if is_a(value, str):
        return str(value)
    if elements := elements_of(value, most=_LONGEST_LIST):
        items = [_simple(item) for item in elements]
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
    """The running functions, innermost first, but for the one that iterates.

    If that kept its own frame, the cycle would hold every caller's tensors until a collection.
    """
    frame: FrameType | None = sys._getframe(1).f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def frames_in_command() -> Iterator[FrameType]:
    """Those inside tracediff's own command, if that started the program."""
    return takewhile(lambda f: _owner(f.f_globals.get("__name__")) is not _Owner.COMMAND, frames())


def program_frames() -> Iterator[FrameType]:
    """The running functions of the program itself, innermost first."""
    return filter(is_of_program, frames_in_command())


def is_of_program(frame: FrameType) -> bool:
    return _owner(frame.f_globals.get("__name__")) is _Owner.PROGRAM


def is_users(frame: FrameType) -> bool:
    """Whether a frame is of the program, and not of a library that it has installed."""
    is_own = not frame.f_code.co_filename.startswith(LIBRARIES)
    return is_of_program(frame) and (is_own or frame.f_globals.get("__name__") == "__main__")


def is_called_by_user(*, directly: bool = False) -> bool:
    """Whether the user's code called the running hook, perhaps through the standard library."""
    for frame in frames():
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        is_standard = package in sys.stdlib_module_names and package != "__main__"
        if package != "tracediff" and (directly or not is_standard):
            return is_users(frame)
    return False


def is_called_by_framework() -> bool:
    """Whether a framework lies between the running hook and the user's code."""
    for frame in takewhile(lambda frame: not is_users(frame), frames()):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in _FRAMEWORKS and package not in sys.stdlib_module_names:
            return True
    return False


def is_of_framework(module: str) -> bool:
    """Whether a module belongs to a framework, to the standard library or to tracediff."""
    return _owner(module) is not _Owner.PROGRAM


def called_from(
    position: tuple[str, int], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Run a function as the work of a line that ran earlier, as one that put a graph together."""
    return function(*args, **kwargs)


def original_path(path: str) -> str:
    """A path as the user knows it, though a rerun may run in a copy of the working folder."""
    return path.removeprefix(os.environ.get(COPIED_ROOT, ""))


def calling_line() -> str:
    for frame in frames():
        if frame.f_code is called_from.__code__:
            return "{}:{}".format(*frame.f_locals["position"])
        owner = _owner(frame.f_globals.get("__name__"))
        if owner is _Owner.PROGRAM:
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        if owner is _Owner.COMMAND:
            break
    return ""


def program_positions() -> list[tuple[str, int]]:
    """The program's line that is running, and the lines that called it within one module."""
    found: list[tuple[str, int]] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(found) < _MOST_CALLERS:
        owner = _owner(frame.f_globals.get("__name__"))
        if owner is _Owner.PROGRAM:
            is_decorator = found and frame.f_code.co_flags & inspect.CO_VARARGS
            found += [] if is_decorator else [(frame.f_code.co_filename, frame.f_lineno or 0)]
        elif owner is _Owner.COMMAND or (found and owner is _Owner.RECORDER):
            break
        elif frame.f_code is called_from.__code__:
            return [frame.f_locals["position"]]
        frame = frame.f_back
    return found


def is_ours(frame: FrameType) -> bool:
    """Whether it runs tracediff's own code, or a recorder's."""
    return _owner(frame.f_globals.get("__name__")) in (_Owner.COMMAND, _Owner.RECORDER)


def call_positions(function: Callable[..., Any]) -> list[tuple[str, int] | None]:
    """The line that is calling a function, and the function's last, if those are the program's."""
    plain = inspect.unwrap(function)
    is_own = inspect.isfunction(plain) and _owner(plain.__module__) is _Owner.PROGRAM
    return [next(iter(program_positions()), None), last_line(plain.__code__) if is_own else None]


@lru_cache(maxsize=4096)
def last_line(code: CodeType) -> tuple[str, int]:
    return code.co_filename, max(line or 0 for *_, line in code.co_lines())


class _Owner(Enum):
    PROGRAM = auto()
    FRAMEWORK = auto()
    RECORDER = auto()
    COMMAND = auto()


@cache
def _owner(module: str | None) -> _Owner:
    package = str(module).partition(".")[0]
    if str(module).startswith("tracediff.cli"):
        return _Owner.COMMAND
    if package == "tracediff" or package.startswith("tracediff_"):
        return _Owner.RECORDER
    return _Owner.FRAMEWORK if package in _FRAMEWORKS else _Owner.PROGRAM
