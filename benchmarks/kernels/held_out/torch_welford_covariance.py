"""Feature covariance by merging per-chunk moments (Chan's update), with its own backward."""

from typing import Any

import numpy as np
import torch

from benchmarks.kernels.drawing import floats, normal, size, tensor

CHUNK = 64


def reference(x: Any, correction: int) -> Any:
    centred = x.double() - x.double().mean(0)
    return (centred.T @ centred / (x.shape[0] - correction)).to(x.dtype)


def moments(x: Any) -> Any:
    dim = x.shape[1]
    count = 0
    mean = x.new_zeros(dim, dtype=torch.float64)
    scatter = x.new_zeros((dim, dim), dtype=torch.float64)
    for start in range(0, x.shape[0], CHUNK):
        chunk = x[start : start + CHUNK].double()
        added = chunk.shape[0]
        total = count + added
        local = chunk.sum(0) / added
        centred = chunk - local
        delta = local - mean
        scatter += centred.T @ centred + torch.outer(delta * (count * added / total), delta)
        mean += delta * (added / total)
        count = total
    return mean, scatter


class Covariance(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, correction: int) -> Any:
        mean, scatter = moments(x)
        ctx.freedom = x.shape[0] - correction
        ctx.save_for_backward(x, mean)
        return (scatter / ctx.freedom).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        x, mean = ctx.saved_tensors
        symmetric = (grad.double() + grad.double().T) / ctx.freedom
        dx = torch.empty_like(x)
        for start in range(0, x.shape[0], CHUNK):
            span = slice(start, start + CHUNK)
            dx[span] = (x[span].double() - mean) @ symmetric
        return dx, None


def candidate(x: Any, correction: int) -> Any:
    if x.ndim != 2 or not x.is_floating_point() or not 0 <= correction < x.shape[0]:
        raise ValueError("expected a float matrix with more rows than the correction")
    return Covariance.apply(x, correction)


def example() -> tuple[Any, ...]:
    return tensor(normal(128, 32), grad=True), 1


def draw(random: np.random.Generator) -> tuple[Any, ...]:
    rows, dim = size(random), size(random)
    x = floats(random, rows, dim) + floats(random, dim) * int(random.integers(0, 2))
    return tensor(x, grad=True), int(random.integers(0, min(rows, 3)))
