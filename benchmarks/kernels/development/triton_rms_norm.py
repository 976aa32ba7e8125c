"""An RMS norm in Triton, with its own backward pass."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from benchmarks.kernels.drawing import floats, normal, size, tensor


@triton.jit
def forward_rows(x: Any, w: Any, y: Any, saved: Any, m: Any, n: Any, WIDE: tl.constexpr) -> Any:
    row, column = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None], tl.arange(0, WIDE)[None, :]
    inside = (row < m) & (column < n)
    values = tl.load(x + row * n + column, mask=inside, other=0.0)
    scale = 1.0 / tl.sqrt(tl.sum(values * values, 1, keep_dims=True) / n + 1e-6)
    gain = tl.load(w + column, mask=column < n, other=0.0)
    tl.store(saved + row, scale, mask=row < m)
    tl.store(y + row * n + column, values * scale * gain, mask=inside)


@triton.jit
def backward_rows(
    g: Any, x: Any, w: Any, saved: Any, dx: Any, dw: Any, m: Any, n: Any, WIDE: tl.constexpr
) -> Any:
    row, column = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None], tl.arange(0, WIDE)[None, :]
    inside = (row < m) & (column < n)
    scale = tl.load(saved + row, mask=row < m, other=0.0)
    unit = tl.load(x + row * n + column, mask=inside, other=0.0) * scale
    given = tl.load(g + row * n + column, mask=inside, other=0.0)
    scaled = given * tl.load(w + column, mask=column < n, other=0.0)
    along = tl.sum(scaled * unit, 1, keep_dims=True) / n
    tl.store(dx + row * n + column, (scaled - unit * along) * scale, mask=inside)
    part = tl.sum(given * unit, 0, keep_dims=True)
    tl.store(dw + tl.program_id(0) * n + column, part, mask=column < n)


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Any, weight: Any) -> Any:
        x, weight, (m, n) = x.contiguous(), weight.contiguous(), x.shape
        y, saved = torch.empty_like(x), torch.empty(m)
        forward_rows[(triton.cdiv(m, 64),)](x, weight, y, saved, m, n, triton.next_power_of_2(n))
        context.save_for_backward(x, weight, saved)
        return y

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        x, weight, saved = context.saved_tensors
        (m, n), gradient = x.shape, gradient.contiguous()
        dx, parts = torch.empty_like(x), torch.empty(triton.cdiv(m, 64), n)
        wide = triton.next_power_of_2(n)
        backward_rows[(len(parts),)](gradient, x, weight, saved, dx, parts, m, n, wide)
        return dx, parts.sum(0)


def candidate(x: Any, weight: Any) -> Any:
    return Norm.apply(x, weight)


def reference(x: Any, weight: Any) -> Any:
    return torch.nn.functional.rms_norm(x, x.shape[1:], weight, 1e-6)


def example() -> tuple[Any, ...]:
    return tensor(normal(8, 64), grad=True), torch.ones(64, requires_grad=True)


def draw(random: np.random.Generator) -> tuple[Any, ...]:
    m, n = size(random), size(random)
    return tensor(floats(random, m, n), grad=True), tensor(floats(random, n), grad=True)
