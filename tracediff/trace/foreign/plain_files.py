"""Arrays with no header: raw little-endian values, or numbers as text.

A name says what it can, as in `hidden.7x16.f32`. An array with no shape is flat, and takes its
partner's.
"""

import math
import re
from collections.abc import Iterator
from decimal import Decimal
from functools import partial
from pathlib import Path

import numpy as np

from tracediff.errors import TracediffError
from tracediff.trace.dtypes import Array, as_values, dtype_named
from tracediff.trace.foreign.tensor import ONLY_ARRAY, ForeignTensor
from tracediff.trace.mapped import map_array

RAW_TYPES = {
    **{f".f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f".i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    ".bf16": "bfloat16",
    ".u8": "uint8",
}
UNTYPED, TEXT = (".bin", ".raw"), (".txt", ".csv")
"""These may be anything, so they are arrays only in a folder that has no other tensors."""
_SHAPE = re.compile(r"\.(\d+(?:x\d+)*)$")
_SEPARATORS = re.compile(r"[\s,;\[\]]+")


def read(path: Path) -> Iterator[ForeignTensor]:
    """Nothing, for a text that is not all numbers. Raw values of no stated type are float32."""
    if path.suffix.lower() in TEXT:
        yield from _read_text(path)
        return
    dtype, size = RAW_TYPES.get(path.suffix.lower(), "float32"), path.stat().st_size
    stored = np.dtype(str(dtype_named(dtype).stored_as))
    if size % stored.itemsize:
        raise TracediffError(f"{path} has {size:,} bytes, which are not whole {dtype} values.")
    shape = _shape_of(path, size // stored.itemsize)
    yield ForeignTensor(path, "raw", ONLY_ARRAY, dtype, shape, partial(_mapped, path, dtype, shape))


def _mapped(path: Path, dtype: str, shape: tuple[int, ...]) -> Array:
    return as_values(map_array(path, np.dtype(str(dtype_named(dtype).stored_as)), shape), dtype)


def file_name(name: str, values: Array) -> str:
    """What `read` takes back as these values."""
    [suffix] = (suffix for suffix, dtype in RAW_TYPES.items() if dtype == values.dtype.name)
    return f"{name}.{'x'.join(map(str, values.shape)) or 1}{suffix}"


def _read_text(path: Path) -> Iterator[ForeignTensor]:
    words = list(filter(None, _SEPARATORS.split(path.read_text("utf-8-sig", "replace"))))
    try:
        values: Array = np.array(words, np.float64)
    except ValueError:
        return
    if words:
        is_whole = all(word.lstrip("+-").isdecimal() for word in words)
        values = values.astype(np.int64 if is_whole else np.float32).reshape(
            _shape_of(path, len(words))
        )
        about = path, "text", ONLY_ARRAY, values.dtype.name, values.shape, values.view
        yield ForeignTensor(*about, resolution=0.0 if is_whole else _resolution(words))


def _resolution(words: list[str]) -> float:
    """Half a unit of the usual last digit. A format that drops zeros makes only a few shorter."""
    places = [
        place
        for word in words[:1000]
        if isinstance(place := Decimal(word).as_tuple().exponent, int) and Decimal(word)
    ]
    return float(10.0 ** np.median(places) / 2) if places else 0.0


def _shape_of(path: Path, count: int) -> tuple[int, ...]:
    if not (given := _SHAPE.search(path.stem)) or "x" not in given[1]:
        return (count,)
    shape = tuple(map(int, given[1].split("x")))
    if math.prod(shape) != count:
        raise TracediffError(f"{path} has {count:,} values, not the {given[1]} that its name says.")
    return shape
