"""Strided, padded NHWC convolution as one product per filter tap in MLX, with a custom VJP."""

from typing import Any

import mlx.core as mx
import numpy as np

from benchmarks.kernels.drawing import floats, normal, size

GRADIENTS = ("x", "w")


def reference(x: Any, w: Any, stride: int, padding: int) -> Any:
    padded = mx.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    return mx.conv2d(padded, w)[:, ::stride, ::stride]


def windows(x: Any, w: Any, stride: int) -> Any:
    height = (x.shape[1] - w.shape[1]) // stride + 1
    width = (x.shape[2] - w.shape[2]) // stride + 1
    for i in range(w.shape[1]):
        rows = slice(i, i + (height - 1) * stride + 1, stride)
        for j in range(w.shape[2]):
            yield i, j, rows, slice(j, j + (width - 1) * stride + 1, stride)


def valid_conv(stride: int) -> Any:
    @mx.custom_function
    def conv(x: Any, w: Any) -> Any:
        total = mx.array(0.0)
        for i, j, rows, cols in windows(x, w, stride):
            total = total + x[:, rows, cols] @ w[:, i, j].T
        return total

    @conv.vjp
    def conv_vjp(primals: Any, grad: Any, output: Any) -> Any:
        x, w = primals
        dx, dw = mx.zeros_like(x), mx.zeros_like(w)
        flat = grad.reshape(-1, w.shape[0])
        for i, j, rows, cols in windows(x, w, stride):
            dx[:, rows, cols] = dx[:, rows, cols] + grad @ w[:, i, j]
            dw[:, i, j] = flat.T @ x[:, rows, cols].reshape(-1, x.shape[3])
        return dx, dw

    return conv


def candidate(x: Any, w: Any, stride: int, padding: int) -> Any:
    assert x.ndim == w.ndim == 4 and x.shape[3] == w.shape[3] and x.dtype == w.dtype == mx.float32
    assert x.size > 0 and w.size > 0 and stride >= 1 and padding >= 0
    padded = mx.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    assert padded.shape[1] >= w.shape[1] and padded.shape[2] >= w.shape[2]
    return valid_conv(stride)(padded, w)


def example() -> tuple[Any, ...]:
    return mx.array(normal(2, 16, 16, 8)), mx.array(normal(16, 3, 3, 8, seed=1)), 1, 1


def draw(random: np.random.Generator) -> tuple[Any, ...]:
    stride, padding = size(random, 4), int(random.integers(0, 3))
    height, width = random.permutation([size(random, 200), size(random, 16)]).tolist()
    taps = [min(size(random, 5), extent + 2 * padding) for extent in (height, width)]
    channels = size(random, 16)
    x = floats(random, size(random, 3), height, width, channels)
    return mx.array(x), mx.array(floats(random, size(random, 16), *taps, channels)), stride, padding
