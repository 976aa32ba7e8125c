"""Random arguments for the development kernels, far broader than their examples."""

from typing import Any

import numpy as np
import torch


def size(random: np.random.Generator, most: int = 300) -> int:
    return int(np.exp(random.uniform(0, np.log(most + 1))))


def floats(random: np.random.Generator, *shape: int, widest: float = 100) -> Any:
    """Of a random scale, and now and then all below zero."""
    values = random.standard_normal(shape) * random.choice([1e-3, 0.1, 1, 1, 1, 5, widest])
    return (-abs(values) if random.random() < 0.15 else values).astype(np.float32)


def tensor(values: Any, dtype: Any = torch.float32, *, grad: bool = False) -> Any:
    return torch.tensor(values).to(dtype).requires_grad_(grad)


def normal(*shape: int, seed: int = 0) -> Any:
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)
