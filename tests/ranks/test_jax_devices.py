"""One JAX process with four CPU devices."""

import subprocess
import sys

import pytest

import tracediff

pytestmark = pytest.mark.slow

SCRIPT = """
import jax, numpy as np, optax, tracediff
jax.config.update("jax_num_cpu_devices", 4)
from flax import nnx
from jax import P

mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
x = np.random.default_rng(0).normal(size=(8, 8)).astype("float32")

def put(array, *axes):
    return jax.device_put(array, jax.NamedSharding(mesh, P(*axes)))

class Net(nnx.Module):
    def __init__(self, gain):
        rngs, self.gain = nnx.Rngs(0), gain
        self.up, self.down = nnx.Linear(8, 16, rngs=rngs), nnx.Linear(16, 8, rngs=rngs)

    def __call__(self, x):
        return self.down(jax.nn.tanh(self.up(x)) * np.repeat(np.float32([1, self.gain]), 8))

def step(model, optimizer, x):
    optimizer.update(model, nnx.grad(lambda model: (model(x) ** 2).mean())(model))

for name, gain in (("single", 1), ("sharded", 1), ("faulty", 1.5)):
    model = Net(gain)
    if name != "single":
        model.up.kernel.set_value(put(model.up.kernel[...], None, "model"))
        model.down.kernel.set_value(put(model.down.kernel[...], "model"))
    with tracediff.record(name):
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        nnx.jit(step)(model, optimizer, x if name == "single" else put(x, "data"))

def by_hand(finish):
    product = lambda a, b: finish(a @ b)
    specs = {"in_specs": (P(None, "model"), P("model")), "out_specs": P(), "check_vma": False}
    return jax.jit(jax.shard_map(product, mesh=mesh, **specs))(x, x)

is_last = lambda: jax.lax.axis_index("data") * jax.lax.axis_index("model")
for name, result in {
    "product": x @ x,
    "reduced": by_hand(lambda y: jax.lax.psum(y, "model")),
    "unreduced": by_hand(lambda y: y),
    "odd": by_hand(lambda y: jax.lax.psum(y, "model") + is_last()),
}.items():
    with tracediff.record(name):
        tracediff.log("y", result)
        jax.grad(lambda a, b: (a * b).sum(), (0, 1))(x[0], x[1])  # Traced, on NumPy's values.
"""


@pytest.fixture(scope="module")
def compare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("devices")
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=folder, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return lambda a, b: tracediff.compare(folder / a, folder / b, strict=True)


def test_a_sharded_step_agrees_with_one_device(compare):
    assert compare("single", "sharded").passed
    assert compare("product", "reduced").passed


def test_a_fault_in_a_compiled_step_names_the_devices_that_hold_it(compare):
    assert compare("single", "faulty").first_divergence.ranks == (1, 3)


def test_a_missing_psum_is_named(compare):
    assert compare("product", "unreduced").first_divergence.kind == "all_reduce"


def test_a_replica_that_reading_the_array_would_never_show_is_found(compare):
    assert compare("product", "odd").first_divergence.ranks == (3,)
