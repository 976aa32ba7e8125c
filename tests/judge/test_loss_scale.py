"""A loss that the program scales by hand."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen

import tracediff
from tests.judge.loops import batch, outcome

pytestmark = pytest.mark.slow

OPTIMIZERS = {"adam": optax.adam, "sgd": optax.sgd}


def train(path, optimizer="adam", scale=1.0, undone=None, dtype=jnp.float32, total=jnp.mean):
    model, optimizer = linen.Dense(10, dtype=dtype), OPTIMIZERS[optimizer](1e-2)
    weights = model.init(jax.random.key(0), batch(0)[0].numpy())
    state = optimizer.init(weights)

    def loss_of(weights, x, y):
        logits = model.apply(weights, x).astype(jnp.float32)
        loss = total(optax.softmax_cross_entropy_with_integer_labels(logits, y))
        return loss if scale == 1 else loss * scale

    @jax.jit
    def step(weights, state, x, y):
        gradients = jax.tree.map(lambda g: g / (undone or scale), jax.grad(loss_of)(weights, x, y))
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, updates), state

    with tracediff.record(path):
        for number in range(5):
            weights, state = step(weights, state, *(x.numpy() for x in batch(number, rows=64)))
    return path


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_scale_that_is_taken_off_again_is_no_fault(tmp_path, optimizer, dtype):
    plain = train(tmp_path / "a", optimizer)
    scaled = train(tmp_path / "b", optimizer, 1024.0, dtype=dtype)
    assert outcome(plain, scaled) == outcome(scaled, plain) == "pass"
    assert "candidate scales its loss by 1024" in str(tracediff.compare(plain, scaled))
    assert tracediff.compare(plain, scaled, stages=["loss", "gradients"]).verdict == "fail"


@pytest.mark.parametrize(
    ("optimizer", "changes", "stage"),
    [
        ("adam", {"scale": 1024.0, "undone": 1}, "loss"),
        ("adam", {"scale": 1024.0, "undone": 512}, "optimizer"),
        ("sgd", {"scale": 1024.0, "undone": 1}, "updates"),
        ("sgd", {"scale": 1000.0, "undone": 1024}, "loss"),
        ("sgd", {"total": jnp.sum}, "loss"),
    ],
)
def test_any_other_factor_fails(tmp_path, optimizer, changes, stage):
    traces = train(tmp_path / "a", optimizer), train(tmp_path / "b", optimizer, **changes)
    assert outcome(*traces) == ("fail", stage, 0)
