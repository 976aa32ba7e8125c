"""Layer normalisation of float16 rows in Triton, with a fused backward pass."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from benchmarks.kernels.drawing import floats, normal, size, tensor

ROWS = 64
WIDEST = 8192


def reference(x: Any, weight: Any, bias: Any, eps: float) -> Any:
    centred = x.float() - x.float().mean(-1, keepdim=True)
    variance = centred.square().mean(-1, keepdim=True)
    return (centred / torch.sqrt(variance + eps) * weight.float() + bias.float()).to(x.dtype)


@triton.jit
def forward_kernel(
    x_ptr: Any,
    w_ptr: Any,
    b_ptr: Any,
    y_ptr: Any,
    mean_ptr: Any,
    rstd_ptr: Any,
    m: Any,
    n: Any,
    eps: Any,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * block_m + tl.arange(0, block_m)
    cols = tl.arange(0, block_n)
    mask = (rows[:, None] < m) & (cols[None, :] < n)
    at = rows[:, None] * n + cols[None, :]
    x = tl.load(x_ptr + at, mask=mask, other=0.0).to(tl.float32)
    mean = tl.sum(x, axis=1) / n
    centred = tl.where(mask, x - mean[:, None], 0.0)
    rstd = 1.0 / tl.sqrt(tl.sum(centred * centred, axis=1) / n + eps)
    w = tl.load(w_ptr + cols, mask=cols < n, other=0.0).to(tl.float32)
    b = tl.load(b_ptr + cols, mask=cols < n, other=0.0).to(tl.float32)
    tl.store(y_ptr + at, centred * rstd[:, None] * w[None, :] + b[None, :], mask=mask)
    tl.store(mean_ptr + rows, mean, mask=rows < m)
    tl.store(rstd_ptr + rows, rstd, mask=rows < m)


@triton.jit
def backward_kernel(
    x_ptr: Any,
    w_ptr: Any,
    dy_ptr: Any,
    mean_ptr: Any,
    rstd_ptr: Any,
    dx_ptr: Any,
    dw_ptr: Any,
    db_ptr: Any,
    m: Any,
    n: Any,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64)
    rows = block * block_m + tl.arange(0, block_m)
    cols = tl.arange(0, block_n)
    mask = (rows[:, None] < m) & (cols[None, :] < n)
    at = rows[:, None] * n + cols[None, :]
    x = tl.load(x_ptr + at, mask=mask, other=0.0).to(tl.float32)
    dy = tl.load(dy_ptr + at, mask=mask, other=0.0).to(tl.float32)
    w = tl.load(w_ptr + cols, mask=cols < n, other=0.0).to(tl.float32)
    rstd = tl.load(rstd_ptr + rows, mask=rows < m, other=0.0)[:, None]
    unit = (x - tl.load(mean_ptr + rows, mask=rows < m, other=0.0)[:, None]) * rstd
    scaled = dy * w[None, :]
    shift = tl.sum(scaled, axis=1)[:, None] + unit * tl.sum(scaled * unit, axis=1)[:, None]
    tl.store(dx_ptr + at, (scaled - shift / n) * rstd, mask=mask)
    tl.store(dw_ptr + block * n + cols, tl.sum(dy * unit, axis=0), mask=cols < n)
    tl.store(db_ptr + block * n + cols, tl.sum(dy, axis=0), mask=cols < n)


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, eps: float) -> Any:
        m, n = x.shape
        y = torch.empty_like(x)
        mean, rstd = x.new_empty((2, m), dtype=torch.float32)
        forward_kernel[(triton.cdiv(m, ROWS),)](
            x, weight, bias, y, mean, rstd, m, n, eps, ROWS, triton.next_power_of_2(n)
        )
        ctx.save_for_backward(x, weight, mean, rstd)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Any) -> Any:
        x, weight, mean, rstd = ctx.saved_tensors
        m, n = x.shape
        blocks = triton.cdiv(m, ROWS)
        dx = torch.empty_like(x)
        dw, db = x.new_empty((2, blocks, n), dtype=torch.float32)
        backward_kernel[(blocks,)](
            x,
            weight,
            dy.contiguous(),
            mean,
            rstd,
            dx,
            dw,
            db,
            m,
            n,
            ROWS,
            triton.next_power_of_2(n),
        )
        return dx, dw.sum(0).to(x.dtype), db.sum(0).to(x.dtype), None


def candidate(x: Any, weight: Any, bias: Any, eps: float) -> Any:
    assert x.ndim == 2 and weight.shape == bias.shape == x.shape[1:]
    assert x.dtype == weight.dtype == bias.dtype and x.dtype in (torch.float16, torch.float32)
    assert 0 < x.shape[1] <= WIDEST and eps > 0
    return LayerNorm.apply(x.contiguous(), weight.contiguous(), bias.contiguous(), float(eps))


def example() -> tuple[Any, ...]:
    arrays = normal(32, 128), normal(128, seed=1), normal(128, seed=2)
    return (*(tensor(a, torch.float16, grad=True) for a in arrays), 1e-5)


def draw(random: np.random.Generator) -> tuple[Any, ...]:
    m, n = size(random), size(random)
    arrays = floats(random, m, n), floats(random, n, widest=5), floats(random, n)
    eps = float(random.choice([1e-5, 1e-5, 1e-3, 0.1]))
    return (*(tensor(a, torch.float16, grad=True) for a in arrays), eps)
