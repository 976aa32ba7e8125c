"""A running sum in float16, by chunks whose totals are carried in float32."""

from typing import Any

import numpy as np
import torch

from benchmarks.kernels.drawing import floats, normal, size, tensor


def candidate(x: Any) -> Any:
    out, carried = torch.empty(x.shape, dtype=x.dtype), torch.zeros(len(x), 1)
    for start in range(0, x.shape[1], 32):
        chunk = x[:, start : start + 32].float()
        sums = chunk @ torch.ones(chunk.shape[1], chunk.shape[1]).triu() + carried
        out[:, start : start + 32] = sums.to(x.dtype)
        carried = carried + chunk.sum(1, keepdim=True)
    return out


def reference(x: Any) -> Any:
    return x.cumsum(1)


def example() -> tuple[Any, ...]:
    return (tensor(normal(4, 32), torch.float16),)


def draw(random: np.random.Generator) -> tuple[Any, ...]:
    return (tensor(floats(random, size(random), size(random)), torch.float16),)
