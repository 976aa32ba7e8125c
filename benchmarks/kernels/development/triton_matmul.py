"""A tiled product of two matrices in Triton."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from benchmarks.kernels.drawing import floats, normal, size, tensor


@triton.jit
def tiles(
    a: Any, b: Any, c: Any, m: Any, n: Any, k: Any, am: Any, ak: Any, bk: Any, bn: Any
) -> Any:
    row = tl.program_id(0) * 128 + tl.arange(0, 128)[:, None]
    column = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    total = tl.zeros((128, 128), tl.float32)
    for start in range(0, k, 64):
        inner = start + tl.arange(0, 64)
        in_a, in_b = (row < m) & (inner[None, :] < k), (inner[:, None] < k) & (column < n)
        left = tl.load(a + row * am + inner[None, :] * ak, mask=in_a, other=0.0)
        right = tl.load(b + inner[:, None] * bk + column * bn, mask=in_b, other=0.0)
        total += tl.dot(left, right, input_precision="ieee")
    tl.store(c + row * n + column, total, mask=(row < m) & (column < n))


def candidate(a: Any, b: Any) -> Any:
    (m, k), n = a.shape, b.shape[1]
    out = torch.empty(m, n)
    tiles[triton.cdiv(m, 128), triton.cdiv(n, 128)](a, b, out, m, n, k, *a.stride(), *b.stride())
    return out


def reference(a: Any, b: Any) -> Any:
    return a @ b


def example() -> tuple[Any, ...]:
    return tensor(normal(16, 64)), tensor(normal(64, 32, seed=1))


def draw(random: np.random.Generator) -> tuple[Any, ...]:
    m, k, n = (size(random) for _ in range(3))
    return tensor(floats(random, m, k)), tensor(floats(random, k, n))
