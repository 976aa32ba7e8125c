"""Generalised advantage estimation as a chunked, log-step reverse scan in MLX."""

from typing import Any

import mlx.core as mx
import numpy as np

from benchmarks.kernels.drawing import floats, normal, size

CHUNK = 32


def reference(rewards: Any, values: Any, dones: Any, gamma: float, lam: float) -> Any:
    advantage = mx.zeros_like(rewards[:, 0])
    advantages = []
    for t in reversed(range(rewards.shape[1])):
        alive = (dones[:, t] == 0).astype(rewards.dtype)
        delta = rewards[:, t] + gamma * alive * values[:, t + 1] - values[:, t]
        advantage = delta + gamma * lam * alive * advantage
        advantages.append(advantage)
    return mx.stack(advantages[::-1], axis=1)


def scan_chunk(gain: Any, total: Any) -> Any:
    shift = 1
    while shift < total.shape[1]:
        padding = [(0, 0), (0, shift)]
        total = total + gain * mx.pad(total[:, shift:], padding)
        gain = gain * mx.pad(gain[:, shift:], padding, constant_values=1.0)
        shift *= 2
    return gain, total


def candidate(rewards: Any, values: Any, dones: Any, gamma: float, lam: float) -> Any:
    batch, steps = rewards.shape
    assert rewards.size > 0 and values.shape == (batch, steps + 1) and dones.shape == rewards.shape
    assert rewards.dtype == values.dtype == mx.float32 and 0 <= gamma <= 1 and 0 <= lam <= 1
    carry = mx.zeros((batch, 1))
    chunks = []
    for stop in range(steps, 0, -CHUNK):
        start = max(stop - CHUNK, 0)
        discount = gamma * (dones[:, start:stop] == 0).astype(mx.float32)
        target = rewards[:, start:stop] + discount * values[:, start + 1 : stop + 1]
        gain, total = scan_chunk(discount * lam, target - values[:, start:stop])
        advantages = total + gain * carry
        carry = advantages[:, :1]
        chunks.append(advantages)
    return mx.concatenate(chunks[::-1], axis=1)


def example() -> tuple[Any, ...]:
    dones = (np.random.default_rng(2).random((8, 64)) < 0.05).astype(np.int32)
    return mx.array(normal(8, 64)), mx.array(normal(8, 65, seed=1)), mx.array(dones), 0.99, 0.95


def draw(random: np.random.Generator) -> tuple[Any, ...]:
    batch, steps = size(random, 64), size(random)
    dones = random.random((batch, steps)) < random.choice([0.0, 0.02, 0.1, 0.5])
    gamma, lam = (float(random.choice([0.0, 0.5, 0.9, 0.95, 0.99, 0.99, 1.0])) for _ in range(2))
    rewards, values = floats(random, batch, steps), floats(random, batch, steps + 1)
    return mx.array(rewards), mx.array(values), mx.array(dones.astype(np.int32)), gamma, lam
