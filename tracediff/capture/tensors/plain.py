"""Python's own numbers and text, and lists of them, as arrays."""

from numbers import Number
from typing import Any

import numpy as np

from tracediff.capture.objects import elements_of, is_a
from tracediff.trace.dtypes import Array


def is_plain(value: Any) -> bool:
    """Whether a value is a number, a text, or a rectangular list of either."""
    is_text = is_a(value, np.ndarray) and value.dtype.kind in "SUT"
    return is_text or _shape(value) is not None


def as_array(value: Any) -> Array:
    array = np.asarray(_as_lists(value))
    return array.astype(np.float64) if array.dtype.kind == "O" else array  # Such as a Fraction.


def _as_lists(value: Any) -> Any:
    return value if (items := elements_of(value)) is None else list(map(_as_lists, items))


def _shape(value: Any) -> tuple[object, ...] | None:
    """The sizes, and then whether the elements are text."""
    if is_a(value, Number | str):
        return (is_a(value, str),)
    if (items := elements_of(value)) is None or hasattr(type(value), "_fields"):
        return None
    shapes = set(map(_shape, items)) or {(False,)}
    return (len(items), *shape) if len(shapes) == 1 and (shape := shapes.pop()) else None
