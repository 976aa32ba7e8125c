"""One attention layer in three frameworks. Each fault's line is marked with its name."""

import inspect
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import mlx.core as mx
import mlx.nn
import numpy as np
import torch

import tracediff

WIDTH, HEADS = 32, 4
_random = np.random.default_rng(0)
WEIGHTS = {name: _random.standard_normal((WIDTH, WIDTH), np.float32) / 4 for name in "qkvo"}


def hidden(length=10):
    return np.random.default_rng(1).standard_normal((2, length, WIDTH), np.float32)


def line_of(marker):
    rows = enumerate(Path(__file__).read_text().splitlines(), 1)
    return next(number for number, text in rows if text.endswith(f"# {marker}"))


class InTorch(torch.nn.Module):
    def __init__(self, fault=""):
        super().__init__()
        self.fault = fault
        for name, weight in WEIGHTS.items():
            self.add_module(name, torch.nn.Linear(WIDTH, WIDTH, bias=False))
            getattr(self, name).weight.data = torch.tensor(weight)

    def forward(self, x):
        q, k, v = (
            f(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        scores = q @ k.mT * (0.25 if self.fault == "scale" else 0.35)  # torch scale
        if self.fault != "cap":
            scores = torch.tanh(scores)  # torch cap
        mixed = scores.softmax(-1) @ v
        mixed = mixed if self.fault == "heads" else mixed.transpose(1, 2)
        return self.o(mixed.reshape(x.shape))  # torch heads


class InMlx(mlx.nn.Module):
    def __init__(self, fault=""):
        super().__init__()
        self.fault = fault
        self.scale = 0.25 if fault == "scale" else 0.35  # mlx setting
        for name, weight in WEIGHTS.items():
            self[name] = mlx.nn.Linear(WIDTH, WIDTH, bias=False)
            self[name].weight = mx.array(weight)

    def __call__(self, x):
        split = (*x.shape[:2], HEADS, -1)
        q, k, v = (self[name](x).reshape(split).transpose(0, 2, 1, 3) for name in "qkv")
        scores = mx.matmul(q, k.swapaxes(-1, -2)) * self.scale  # mlx scale
        if self.fault != "cap":
            scores = mx.tanh(scores)
        mixed = mx.softmax(scores, axis=-1) @ v
        mixed = mixed if self.fault == "heads" else mixed.transpose(0, 2, 1, 3)
        return self.o(mixed.reshape(x.shape))  # mlx heads


class Linear(eqx.Module):
    weight: jax.Array

    def __call__(self, x):
        return x @ self.weight.T


class InJax(eqx.Module):
    q: Linear
    k: Linear
    v: Linear
    o: Linear
    fault: str = eqx.field(static=True)

    def __call__(self, x):
        split = (*x.shape[:-1], HEADS, -1)
        q, k, v = (f(x).reshape(split).swapaxes(-2, -3) for f in (self.q, self.k, self.v))
        scores = jnp.matmul(q, k.mT) * (0.25 if self.fault == "scale" else 0.35)  # jax scale
        if self.fault != "cap":
            scores = jnp.tanh(scores)
        mixed = jax.nn.softmax(scores) @ v
        mixed = mixed if self.fault == "heads" else mixed.swapaxes(-2, -3)
        return jax.vmap(self.o)(mixed.reshape(x.shape))  # jax heads


def in_jax(transform):
    def run(fault, x):
        model = InJax(*(Linear(jnp.asarray(weight)) for weight in WEIGHTS.values()), fault)
        return transform(model, jnp.asarray(x))

    return run


PORTS = {
    "torch": lambda fault, x: InTorch(fault)(torch.tensor(x)).detach(),
    "mlx": lambda fault, x: InMlx(fault)(mx.array(x)),
    "jax": in_jax(lambda model, x: model(x)),
    "jax jit": in_jax(lambda model, x: jax.jit(lambda model, x: model(x))(model, x)),
    "jax vmap": in_jax(lambda model, x: jax.vmap(model)(x)),
    "jax vjp": in_jax(lambda model, x: jax.vjp(model, x)[0]),
}


def recorded(path, port="torch", fault="", length=10, **options):
    with tracediff.record(path, **options):
        PORTS[port](fault, hidden(length))
    return path


def here():
    """The number of the caller's line."""
    return inspect.currentframe().f_back.f_lineno
