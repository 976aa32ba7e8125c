"""python -m benchmarks.speed.jitted_training FOLDER: prints seconds for a brief step in JAX."""

import sys
import time
from pathlib import Path
from typing import Any

import jax
import optax

import tracediff
from benchmarks.ports import resnet
from benchmarks.ports.resnet_linen import ResNet
from benchmarks.speed.recorded_training import FULL_STEPS, STEPS


def seconds_for_each_step() -> float:
    model, optimizer, key = ResNet(), optax.adamw(1e-3), jax.random.key(0)
    images = jax.random.normal(key, (48, 32, 32, 3))
    labels = jax.random.randint(key, (48,), 0, resnet.CLASSES)
    variables = model.init(key, images)

    def loss(weights: Any, images: Any) -> Any:
        logits = model.apply({**variables, "params": weights}, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def train(weights: Any, state: Any, images: Any) -> Any:
        updates, state = optimizer.update(jax.grad(loss)(weights, images), state, weights)
        return optax.apply_updates(weights, updates), state

    weights, compiled = variables["params"], jax.jit(train)
    state = optimizer.init(weights)
    for step in range(FULL_STEPS + STEPS):
        if step == FULL_STEPS:
            start = time.perf_counter()
        weights, state = jax.block_until_ready(compiled(weights, state, images))
    return (time.perf_counter() - start) / STEPS


def main(folder: Path) -> None:
    plain = seconds_for_each_step()
    with tracediff.record(folder):
        print(seconds_for_each_step(), plain)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
