"""Mean of table rows over ragged bags (CSR offsets) in Triton, with an atomic backward pass."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from benchmarks.kernels.drawing import floats, normal, size, tensor

BAGS = 16
SLOTS = 8
COLUMNS = 128


def reference(table: Any, indices: Any, offsets: Any) -> Any:
    bounds = offsets.tolist()
    bags = [table[indices[start:stop]] for start, stop in pairwise(bounds)]
    return torch.stack([bag.sum(0) / max(len(bag), 1) for bag in bags])


@triton.jit
def bag_kernel(
    table_ptr: Any,
    index_ptr: Any,
    offset_ptr: Any,
    pooled_ptr: Any,
    count: Any,
    dim: Any,
    backward: tl.constexpr,
    block_b: tl.constexpr,
    block_s: tl.constexpr,
    block_d: tl.constexpr,
) -> None:
    bags = tl.program_id(0).to(tl.int64) * block_b + tl.arange(0, block_b)
    cols = tl.program_id(1) * block_d + tl.arange(0, block_d)
    start = tl.load(offset_ptr + bags, mask=bags < count, other=0)
    length = tl.load(offset_ptr + bags + 1, mask=bags < count, other=0) - start
    divisor = tl.maximum(length, 1).to(tl.float32)[:, None]
    pooled = pooled_ptr + bags[:, None] * dim + cols[None, :]
    inside = (bags[:, None] < count) & (cols[None, :] < dim)
    if backward:
        tile = tl.load(pooled, mask=inside, other=0.0) / divisor
    else:
        tile = tl.zeros((block_b, block_d), tl.float32)
    longest = tl.max(length, axis=0)
    done = 0
    while done < longest:
        slots = done + tl.arange(0, block_s)
        live = slots[None, :] < length[:, None]
        rows = tl.load(index_ptr + start[:, None] + slots[None, :], mask=live, other=0)
        entries = table_ptr + rows[:, :, None] * dim + cols[None, None, :]
        mask = live[:, :, None] & inside[:, None, :]
        if backward:
            shares = tl.broadcast_to(tile[:, None, :], (block_b, block_s, block_d))
            tl.atomic_add(entries, shares, mask=mask)
        else:
            tile += tl.sum(tl.load(entries, mask=mask, other=0.0), axis=1)
        done += block_s
    if not backward:
        tl.store(pooled, tile / divisor, mask=inside)


def launch(table: Any, indices: Any, offsets: Any, pooled: Any, backward: bool) -> None:
    count, dim = pooled.shape
    grid = (triton.cdiv(count, BAGS), triton.cdiv(dim, COLUMNS))
    bag_kernel[grid](table, indices, offsets, pooled, count, dim, backward, BAGS, SLOTS, COLUMNS)


class EmbeddingBag(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Any, indices: Any, offsets: Any) -> Any:
        pooled = table.new_empty((len(offsets) - 1, table.shape[1]))
        launch(table, indices, offsets, pooled, False)
        ctx.save_for_backward(indices, offsets)
        ctx.table_shape = table.shape
        return pooled

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        indices, offsets = ctx.saved_tensors
        dtable = grad.new_zeros(ctx.table_shape)
        launch(dtable, indices, offsets, grad.contiguous(), True)
        return dtable, None, None


def candidate(table: Any, indices: Any, offsets: Any) -> Any:
    assert table.ndim == 2 and table.dtype == torch.float32
    assert indices.ndim == offsets.ndim == 1 and indices.dtype == offsets.dtype == torch.int64
    assert ((indices >= 0) & (indices < len(table))).all()
    assert offsets[0] >= 0 and offsets[-1] <= len(indices) and (offsets.diff() >= 0).all()
    return EmbeddingBag.apply(table.contiguous(), indices.contiguous(), offsets.contiguous())


def example() -> tuple[Any, ...]:
    indices = np.random.default_rng(1).integers(0, 100, 32)
    offsets = [0, 4, 8, 10, 16, 20, 24, 27, 32]
    table = tensor(normal(100, 64), grad=True)
    return table, tensor(indices, torch.int64), tensor(offsets, torch.int64)


def draw(random: np.random.Generator) -> tuple[Any, ...]:
    rows, dim, total, count = size(random), size(random), size(random), size(random, 100)
    offsets = [0, *sorted(random.integers(0, total + 1, count - 1).tolist()), total]
    table = tensor(floats(random, rows, dim), grad=True)
    return table, tensor(random.integers(0, rows, total), torch.int64), tensor(offsets, torch.int64)
