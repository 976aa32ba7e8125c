"""Quantises each row to int8 in MLX, a tile at a time."""

from typing import Any

import mlx.core as mx
import numpy as np

from benchmarks.kernels.drawing import floats, normal, size


def candidate(x: Any) -> Any:
    peak = mx.zeros((len(x), 1))
    for start in range(0, x.shape[1], 64):
        peak = mx.maximum(peak, mx.abs(x[:, start : start + 64]).max(1, keepdims=True))
    scale = mx.maximum(peak, 1e-8) * (1 / 127)
    codes = mx.clip(mx.round(x * (1 / scale)), -127, 127)
    return codes.astype(mx.int8), scale


def reference(x: Any) -> Any:
    scale = mx.maximum(mx.abs(x).max(1, keepdims=True), 1e-8) / 127
    return mx.round(x / scale).astype(mx.int8), scale


def example() -> tuple[Any, ...]:
    return (mx.array(normal(8, 64)),)


def draw(random: np.random.Generator) -> tuple[Any, ...]:
    return (mx.array(floats(random, size(random), size(random))),)
