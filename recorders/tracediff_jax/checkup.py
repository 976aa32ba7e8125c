"""Runs the tiny model of `tracediff doctor`, compiled, on each of JAX's devices."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
from flax import linen

from tracediff.recorder import HEAD, HIDDEN, INPUT, DeviceCheck


class _Linear(linen.Module):  # type: ignore[misc]
    def __call__(self, x: Any) -> Any:
        return x @ self.get_variable("params", "weight").T


class _Model(linen.Module):  # type: ignore[misc]
    def setup(self) -> None:
        self.hidden, self.head = _Linear(), _Linear()

    def __call__(self, x: Any) -> Any:
        return self.head(jax.nn.tanh(self.hidden(x)))


def checks() -> Iterator[DeviceCheck]:
    devices = dict.fromkeys([*jax.local_devices(backend="cpu"), *jax.local_devices()])
    return (
        DeviceCheck(f"{device.platform}:{device.id}", partial(_run, device)) for device in devices
    )


def _run(device: Any) -> None:
    def loss(weights: Any, x: Any) -> Any:
        return (_Model().apply({"params": weights}, x) ** 2).mean()

    weights = {"hidden": {"weight": HIDDEN}, "head": {"weight": HEAD}}
    jax.block_until_ready(jax.jit(jax.grad(loss))(*jax.device_put((weights, INPUT), device)))
