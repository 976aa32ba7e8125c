"""Each row's largest value and its first place, a tile at a time."""

from typing import Any

import numpy as np
import torch

from benchmarks.kernels.drawing import floats, normal, size, tensor


def candidate(x: Any) -> Any:
    best, place = torch.full((len(x),), -torch.inf), torch.zeros(len(x), dtype=torch.int64)
    for start in range(0, x.shape[1], 32):
        values, places = x[:, start : start + 32].max(1)
        place = torch.where(values > best, places + start, place)
        best = torch.maximum(best, values)
    return best, place


def reference(x: Any) -> Any:
    return x.amax(1), x.argmax(1)


def example() -> tuple[Any, ...]:
    return (tensor(normal(8, 32)),)


def draw(random: np.random.Generator) -> tuple[Any, ...]:
    values = floats(random, size(random), size(random))
    return (tensor(values.round() if random.random() < 0.3 else values),)
