"""NNX and Equinox, jitted and under vmap."""

import equinox
import jax
import jax.numpy as jnp
import pytest
import torch
from flax import nnx

import tracediff
from benchmarks.ports.port import Port
from benchmarks.ports.replaying import replayed
from tests.toys import run

pytestmark = pytest.mark.slow

SIZES = (6, 16), (16, 24), (24, 4)


class Nnx(nnx.Module):
    def __init__(self, function, dtype):
        self.layers = nnx.List(nnx.Linear(*s, param_dtype=dtype, rngs=nnx.Rngs(0)) for s in SIZES)
        self.function = function

    def __call__(self, x):
        return self.layers[2](self.function(self.layers[1](self.layers[0](x))))


class Equinox(equinox.Module):
    layers: list
    function: object = equinox.field(static=True)

    def __call__(self, x):
        return self.layers[2](self.function(self.layers[1](self.layers[0](x))))


def in_nnx(function, dtype, results):
    model = Nnx(function, dtype)
    return Port(
        model, lambda: results.append(nnx.jit(lambda m, x: m(x))(model, jnp.ones((5, 6), dtype)))
    )


def in_equinox(function, dtype, results):
    layers = [equinox.nn.Linear(*sizes, dtype=dtype, key=jax.random.key(0)) for sizes in SIZES]
    model = Equinox(layers, function)
    return Port(
        model,
        lambda: results.append(
            equinox.filter_jit(equinox.filter_vmap(model))(jnp.ones((5, 6), dtype))
        ),
    )


@pytest.fixture
def reference(tmp_path):
    torch.manual_seed(0)
    first, second, third = (torch.nn.Linear(*sizes) for sizes in SIZES)
    model = torch.nn.Sequential(first, second, torch.nn.Tanh(), third)
    return run(tmp_path / "reference", model, torch.randn(5, 6))


@pytest.mark.parametrize("build", [in_nnx, in_equinox])
@pytest.mark.parametrize(("function", "kind"), [(jnp.tanh, None), (jax.nn.relu, "activation")])
def test_inputs_weights_isolation_and_upcast(reference, tmp_path, build, function, kind):
    results, mode = [], {"weights": True, "isolate": True, "upcast": True}
    path = replayed(
        reference, lambda: build(function, jnp.bfloat16, results), tmp_path / "t", **mode
    )
    report = tracediff.compare(reference, path)
    assert (report.first_divergence and report.first_divergence.kind) == kind, report
    assert "isolated 3 of 3 calls" in str(report)
    assert results[-1].dtype == jnp.float32
    assert not jax.config.jax_disable_jit
