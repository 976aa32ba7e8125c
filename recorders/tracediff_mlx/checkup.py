"""Runs the tiny model of `tracediff doctor` on each of MLX's devices."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import mlx.core as mx
from mlx import nn

from tracediff.recorder import HEAD, HIDDEN, INPUT, DeviceCheck


class _Model(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.head = (nn.Linear(*w.T.shape, bias=False) for w in (HIDDEN, HEAD))
        self.hidden.weight, self.head.weight = mx.array(HIDDEN), mx.array(HEAD)

    def __call__(self, x: Any) -> Any:
        return self.head(mx.tanh(self.hidden(x)))


def checks() -> Iterator[DeviceCheck]:
    devices = {"cpu": mx.Device(mx.cpu), "gpu": mx.Device(mx.gpu)}
    return (
        DeviceCheck(name, partial(_run, at)) for name, at in devices.items() if mx.is_available(at)
    )


def _run(device: Any) -> None:
    with mx.stream(device):
        model = _Model()
        mx.eval(nn.value_and_grad(model, lambda x: model(x).square().mean())(mx.array(INPUT)))
