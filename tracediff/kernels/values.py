"""Draws the values of a case's tensors, and lays them out in memory."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tracediff.capture.arrays import Arrays
from tracediff.kernels.example import Argument, Kind, Sizes
from tracediff.trace.dtypes import Array, dtype_named

Shape = tuple[int, ...]
Random = np.random.Generator
_TINY, _LARGE = 1e-3, 100.0
"""A tiny square is below a norm's eps, and `exp` of a large value overflows float32."""
_MOST_QUANTILES = 4096
_SHAKE = 0.5


def rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values)))) if values.size else 0.0


def _scaled(values: Array, size: float) -> Array:
    return values * (size / (rms(values) or 1))


def _in_every_other_row(values: Array, filling: Any) -> Array:
    rows = values.reshape(-1, values.shape[-1]).copy()
    rows[::2] = filling(rows[::2])
    return rows.reshape(values.shape)


VALUES: Mapping[str, Callable[[Array, Random], Array]] = {
    "both signs": lambda x, random: x * random.choice([-1, 1], x.shape),
    "negative": lambda x, _: -abs(x),
    "tiny": lambda x, _: _scaled(x, _TINY),
    "large": lambda x, _: _scaled(x, _LARGE),
    "far below zero": lambda x, _: -_LARGE - abs(_scaled(x, _LARGE)),
    "constant rows": lambda x, _: _in_every_other_row(x, lambda rows: rows[:, :1]),
    "zero rows": lambda x, _: _in_every_other_row(x, lambda _: 0),
    "ties": lambda x, random: random.choice(x.ravel()[:4], x.shape),
}
"""The unusual values that a case may give an argument, each made of ordinary ones."""
WITH_TIES = ("constant rows", "zero rows", "ties")
LAYOUTS = ("transposed", "sliced", "strided", "offset", "broadcast")


def ordinary(argument: Argument, shape: Shape, sizes: Sizes, random: Random) -> Array:
    """Values like the example's. Ones and zeros are shaken, since they hide a missing term."""
    if argument.kind is Kind.BUFFER:
        is_poisoned = argument.is_float and not argument.is_constant
        return np.full(shape, np.nan if is_poisoned else argument.values.flat[0])
    if argument.kind is Kind.PATTERN:
        return _stretched(argument.values, shape)
    if argument.kind is Kind.INDICES:
        return _indices(argument.values, shape, sizes, random)
    known = argument.values.ravel()[:: argument.values.size // _MOST_QUANTILES + 1]
    known = np.sort(known.astype(np.float64))
    if argument.is_constant:
        return np.asarray(known[0] + (abs(known[0]) or 1) * random.uniform(-_SHAKE, _SHAKE, shape))
    lower = random.integers(known.size - 1, size=shape) if known.size > 1 else np.zeros(shape, int)
    return np.asarray(known[lower] + random.random(shape) * np.diff(known, append=known[-1])[lower])


def _stretched(values: Array, shape: Shape) -> Array:
    """It keeps the first and last of each axis, and so a causal mask or sorted offsets."""
    for axis, size in enumerate(shape):
        places = np.linspace(0, values.shape[axis] - 1, size).round().astype(int)
        values = values.take(places, axis)
    return values


def _indices(values: Array, shape: Shape, sizes: Sizes, random: Random) -> Array:
    """They fit every axis that they could point into, or be lengths of. Negative ones stay."""
    stretched, highest = _stretched(values, shape), int(values.max())
    bounds = [(old - (old > highest), new - (old > highest)) for old, new in sizes.items()]
    bounds = [(old, new) for old, new in bounds if old >= highest]
    if highest <= 0 or not bounds:
        return stretched
    bound = min(new for _, new in bounds)
    is_length = highest in sizes
    is_sorted = (np.diff(values.ravel()) >= 0).all()
    is_unique = np.unique(values).size == values.size and values.min() >= 0
    if is_unique and not (is_length or is_sorted) and stretched.size <= bound + 1:
        return random.permutation(bound + 1)[: stretched.size].reshape(shape)
    scaled = np.ceil(stretched * bound / highest)
    return np.where(stretched < 0, stretched, scaled).astype(values.dtype)


def broadcast(values: Array) -> Array:
    """With the same values all along the first axis."""
    return np.broadcast_to(values[:1], values.shape).copy()


def laid_out(values: Array, layout: str, framework: Arrays, like: Any) -> Any:
    """A tensor of these values. What lies between them is NaN, so that reading it shows."""
    if not (layout and framework.has_strides and values.ndim):
        return framework.made(values, like)
    *leading, width = values.shape
    room, view = {
        "transposed": ((*leading[:-1], width, *leading[-1:]), lambda x: x.mT if leading else x),
        "sliced": ((*leading, width + 3), lambda x: x[..., :width]),
        "strided": ((*leading, 2 * width), lambda x: x[..., ::2]),
        "offset": ((values.size + 1,), lambda x: x[1:].reshape(values.shape)),
        "broadcast": ((1, *values.shape[1:]), lambda x: x),
    }[layout]
    is_float = dtype_named(values.dtype.name).kind == "float"
    memory = np.full(room, np.nan if is_float else 0, values.dtype)
    inside: Array = view(memory)  # type: ignore[no-untyped-call]
    inside[...] = values[: len(inside)]
    strides = [
        stride // values.itemsize for stride in np.broadcast_to(inside, values.shape).strides
    ]
    flat = framework.made(memory.ravel(), like)
    return framework.strided(flat, values.shape, strides, int(layout == "offset"))
