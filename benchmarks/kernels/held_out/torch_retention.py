"""Causal linear attention with per-head decay, in chunks with a recurrent state, in PyTorch."""

from typing import Any

import numpy as np
import torch

from benchmarks.kernels.drawing import floats, normal, size, tensor

CHUNK = 32


def reference(q: Any, k: Any, v: Any, decay: Any) -> Any:
    steps = torch.arange(q.shape[1])
    distance = steps[:, None] - steps[None, :]
    weights = torch.tril(decay[:, None, None] ** distance.clamp(min=0))
    return ((q * q.shape[2] ** -0.5) @ k.transpose(1, 2) * weights) @ v


def chunk_step(q: Any, k: Any, v: Any, decay: Any, state: Any) -> Any:
    length = q.shape[1]
    steps = torch.arange(length, device=q.device)
    distance = steps[:, None] - steps[None, :]
    weights = torch.where(distance >= 0, decay ** distance.abs(), 0.0)
    within = (q @ k.transpose(1, 2) * weights) @ v
    before = (q * decay ** (steps[:, None] + 1)) @ state
    faded = k * decay ** (length - 1 - steps[:, None])
    return within + before, state * decay**length + faded.transpose(1, 2) @ v


def candidate(q: Any, k: Any, v: Any, decay: Any) -> Any:
    heads, length, dim = q.shape
    assert k.shape == q.shape and v.shape[:-1] == q.shape[:-1] and decay.shape == (heads,)
    assert q.dtype == k.dtype == v.dtype == decay.dtype
    assert q.dtype in (torch.float32, torch.float64) and ((decay >= 0) & (decay <= 1)).all()
    # The state holds products of k and v that the reference never forms: keep them in range.
    scaled, keys, values = q.double() * dim**-0.5, k.double(), v.double()
    rate = decay.double()[:, None, None]
    state = scaled.new_zeros((heads, dim, v.shape[2]))
    outputs = []
    for start in range(0, length, CHUNK):
        span = slice(start, start + CHUNK)
        out, state = chunk_step(scaled[:, span], keys[:, span], values[:, span], rate, state)
        outputs.append(out)
    return torch.cat(outputs, dim=1).to(q.dtype)


def example() -> tuple[Any, ...]:
    q, k, v = (tensor(normal(4, 64, 16, seed=seed), grad=True) for seed in range(3))
    return q, k, v, tensor([1 - 2.0 ** -(5 + head) for head in range(4)])


def draw(random: np.random.Generator) -> tuple[Any, ...]:
    heads, length, dim, out = size(random, 6), size(random), size(random, 64), size(random, 64)
    q, k, v = (tensor(floats(random, heads, length, d), grad=True) for d in (dim, dim, out))
    return q, k, v, tensor(random.choice([0.0, 0.1, 0.5, 0.9, 0.97, 0.999, 1.0], heads))
