"""Sorts the arrays that a function can reach into weights and data.

Names decide, which is safe: an array on the wrong side finds no partner, and what is computed from
it is compared all the same.
"""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType, FrameType, FunctionType
from typing import Any

from tracediff.capture.channel import Channel
from tracediff.capture.objects import attributes_of
from tracediff.capture.tensors.leaves import Leaf, find_leaves
from tracediff.text import dotted
from tracediff.trace.dtypes import dtype_named

_ONE_WEIGHT = re.compile(
    r"[wbg](te|pe|qkv|[qkvo])?\d*(_.*)?|.*_[wbg]\d*"
    r"|.*(weight|bias|kernel|gamma|beta|table|theta|param|emb(ed|edding)?s?$).*",
    re.IGNORECASE,
)
_DATA = re.compile(r"batch|data|input|cache|past|^kv|grad|^opt|^[xy]s?$", re.IGNORECASE)
_LONGEST_CONTAINER = 2048


def arguments_of(frame: FrameType) -> dict[str, Any]:
    names, rest, named, values = inspect.getargvalues(frame)
    given = {name: values[name] for name in (*names, rest) if name and name in values}
    return given | (values.get(named, {}) if named else {})


def surroundings_of(frame: FrameType) -> dict[str, Any]:
    """The globals and closed-over variables that a function names, or one that it names does."""
    code = frame.f_code
    closure = {name: frame.f_locals.get(name) for name in code.co_freevars}
    found: dict[str, Any] = {}
    pending = [(code, closure)]
    for code, closure in pending:
        named = {name: frame.f_globals[name] for name in _names(code) if name in frame.f_globals}
        for name, value in (named | closure).items():
            if name not in found:
                found[name] = value
                if (function := _function(value)) and function.__globals__ is frame.f_globals:
                    pending.append((function.__code__, _closure(function)))
    return found


def weights_among(variables: Mapping[str, Any], channel: Channel) -> dict[str, list[Leaf]]:
    """For each variable that holds weights, those, with their paths inside it."""

    def is_left_out(value: Any) -> bool:
        is_long = type(value) in (list, tuple, dict) and len(value) > _LONGEST_CONTAINER
        return is_long or callable(value)

    found = {}
    for name, value in variables.items():
        is_bare = channel.is_tensor(value)
        if _DATA.search(name) or (is_bare and not _ONE_WEIGHT.fullmatch(name)):
            continue
        contents = (attributes_of(value) or value) if name == "self" else value
        leaves = find_leaves(contents, channel.is_tensor, is_module=is_left_out)
        floats = (x for x in leaves if dtype_named(channel.dtype_of(x.value)).kind == "float")
        if weights := [leaf for leaf in floats if not leaf.cached]:
            found[name] = weights
    return found


def named(weights: Mapping[str, list[Leaf]]) -> list[Leaf]:
    """A lone container, such as `params`, adds nothing to its weights' names."""
    return [
        Leaf(leaf.slot if len(weights) == 1 and leaf.slot else dotted(name, leaf.slot), leaf.value)
        for name, leaves in weights.items()
        for leaf in leaves
    ]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()


def _function(value: object) -> FunctionType | None:
    """Also one that jit has wrapped. Any other object's attributes may run code."""
    is_wrapped = type(value).__name__ in ("function", "PjitFunction")
    plain = inspect.unwrap(value) if is_wrapped and callable(value) else None
    return plain if isinstance(plain, FunctionType) else None


def _closure(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is not assigned yet.
            found[name] = cell.cell_contents
    return found
