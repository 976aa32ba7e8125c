"""Python's own numbers and text, and lists of them, as arrays."""

from numbers import Number
from typing import Any

import numpy as np

from tracediff.trace.dtypes import Array


def is_plain(value: object) -> bool:
    """Whether a value is a number, a text, or a rectangular list of either."""
    is_text = isinstance(value, np.ndarray) and value.dtype.kind in "SUT"
    return is_text or _shape(value) is not None


def as_array(value: Any) -> Array:
    array = np.asarray(value)
    return array.astype(np.float64) if array.dtype.kind == "O" else array  # Such as a Fraction.


def _shape(value: object) -> tuple[object, ...] | None:
    """The sizes, and then whether the elements are text."""
    if isinstance(value, Number | str):
        return (isinstance(value, str),)
    if not isinstance(value, list | tuple) or hasattr(value, "_fields"):
        return None
    shapes = {_shape(item) for item in value} or {(False,)}
    return (len(value), *shape) if len(shapes) == 1 and (shape := shapes.pop()) else None
