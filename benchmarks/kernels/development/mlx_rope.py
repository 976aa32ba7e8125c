"""RoPE in MLX and bfloat16, with its own backward pass."""

from typing import Any

import mlx.core as mx
import numpy as np

from benchmarks.kernels.drawing import floats, normal, size

GRADIENTS = ("x",)


def turned(x: Any, way: float) -> Any:
    half = x.shape[-1] // 2
    if x.shape[-1] % 2:
        raise ValueError("the width must be even")
    rates = mx.power(10000.0, -mx.arange(half) / half)
    angles = way * mx.arange(x.shape[-2])[:, None] * rates
    first, second = x[..., :half].astype(mx.float32), x[..., half:].astype(mx.float32)
    cos, sin = mx.cos(angles), mx.sin(angles)
    parts = [first * cos - second * sin, second * cos + first * sin]
    return mx.concatenate(parts, -1).astype(x.dtype)


@mx.custom_function
def rope(x: Any) -> Any:
    return turned(x, 1.0)


@rope.vjp
def backward(x: Any, gradient: Any, out: Any) -> Any:
    return turned(gradient, -1.0)


def candidate(x: Any) -> Any:
    return rope(x)


def reference(x: Any) -> Any:
    return mx.fast.rope(x, x.shape[-1], traditional=False, base=10000.0, scale=1.0, offset=0)


def example() -> tuple[Any, ...]:
    return (mx.array(normal(2, 16, 32)).astype(mx.bfloat16),)


def draw(random: np.random.Generator) -> tuple[Any, ...]:
    shape = size(random, 5), size(random), 2 * size(random, 64)
    return (mx.array(floats(random, *shape)).astype(mx.bfloat16),)
