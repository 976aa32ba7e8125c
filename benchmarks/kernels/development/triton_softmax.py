"""A softmax over rows in Triton, which goes over each row's tiles twice."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from benchmarks.kernels.drawing import floats, normal, size, tensor


@triton.jit
def rows(source: Any, target: Any, height: Any, width: Any, stride: Any, TILE: tl.constexpr) -> Any:
    row = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    peak = tl.full((64, 1), -1e30, tl.float32)
    total = tl.zeros((64, 1), tl.float32)
    for start in range(0, width, TILE):
        column = start + tl.arange(0, TILE)[None, :]
        inside = (row < height) & (column < width)
        x = tl.load(source + row * stride + column, mask=inside, other=-1e30)
        higher = tl.maximum(peak, tl.max(x, 1, keep_dims=True))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(x - higher), 1, keep_dims=True)
        peak = higher
    for start in range(0, width, TILE):
        column = start + tl.arange(0, TILE)[None, :]
        inside = (row < height) & (column < width)
        x = tl.load(source + row * stride + column, mask=inside, other=0.0)
        tl.store(target + row * width + column, tl.exp(x - peak) / total, mask=inside)


def candidate(x: Any) -> Any:
    x = x if x.stride(1) == 1 else x.contiguous()
    out = torch.empty(x.shape)
    rows[(triton.cdiv(len(x), 64),)](x, out, len(x), x.shape[1], x.stride(0), TILE=128)
    return out


def reference(x: Any) -> Any:
    return x.softmax(1)


def example() -> tuple[Any, ...]:
    return (tensor(normal(8, 128)),)


def draw(random: np.random.Generator) -> tuple[Any, ...]:
    return (tensor(floats(random, size(random), size(random))),)
