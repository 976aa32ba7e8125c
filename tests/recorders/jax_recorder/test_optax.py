"""Optax's optimizers, all built before the recording begins."""

import equinox
import jax
import numpy as np
import optax
import pytest
from flax import linen
from flax.training.train_state import TrainState
from numpy.testing import assert_array_equal

import tracediff

pytestmark = pytest.mark.slow

X = np.array([[1, -2], [0.25, 3]], np.float32)
PARAMETERS = {"a": np.ones(2, np.float32), "b": np.zeros(2, np.float32)}


def _loss(parameters):
    hidden = X @ parameters["a"]
    tracediff.log("hidden", hidden)
    return (hidden + parameters["b"]).sum()


def _train(optimizer, steps=2, apply=None):
    @jax.jit
    def step(parameters, state):
        updates, state = optimizer.update(jax.grad(_loss)(parameters), state, parameters)
        return (apply or optax.apply_updates)(parameters, updates), state

    parameters, state = PARAMETERS, jax.jit(optimizer.init)(PARAMETERS)
    for _ in range(steps):
        parameters, state = step(parameters, state)
    return parameters


def _runs(made):
    return [(run.type, run.settings.get("lr")) for run in made.trace.optimizer_runs]


SCHEDULE = optax.linear_schedule(1.0, 0.0, 2)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(SCHEDULE, b1=0.5, mask={"a": True, "b": False}),
        optax.apply_if_finite(optax.chain(optax.clip(1.0), optax.adamw(SCHEDULE, b1=0.5)), 3),
        optax.inject_hyperparams(optax.adamw)(SCHEDULE, b1=0.5),
    ],
    ids=["masked", "wrapped", "injected"],
)
def test_settings_are_found_however_the_optimizer_is_put_together(record, optimizer):
    with record() as made:
        parameters = _train(optimizer)
    assert _runs(made) == [("AdamW", 1.0), ("AdamW", 0.5)]
    settings = made.trace.optimizer_runs[0].settings
    assert [settings["beta1"], settings["weight_decay"]] == pytest.approx([0.5, 1e-4])
    assert_array_equal(made.read("optimizer", "b:first_moment"), [0.5, 0.5])
    assert made.read("optimizer", "step", 1) == 2
    assert_array_equal(made.read("updates", "a", 1), parameters["a"])
    assert made.labels("parameters", 1) == ["a", "b"]
    assert made.steps("activations") == [0, 1]


def test_a_partition_is_one_run_for_each_optimizer(record):
    optimizer = optax.partition(
        {"x": optax.adadelta(1.0), "y": optax.sgd(0.5)}, {"a": "x", "b": "y"}
    )
    with record() as made:
        _train(optimizer, steps=1)
    assert _runs(made) == [("adadelta", 1.0), ("SGD", 0.5)]
    assert made.labels("optimizer") == ["a:e_g", "a:e_x"]


@pytest.mark.parametrize("wrap", [lambda steps: steps, lambda steps: optax.chain(steps)])
def test_multi_steps_makes_one_step_of_its_batches(record, wrap):
    optimizer = wrap(optax.MultiSteps(optax.sgd(0.5, momentum=0.5), 2))
    with record() as made:
        parameters = _train(optimizer, steps=4)
    assert made.labels("loss", 0) == made.labels("loss", 1) == ["loss", "loss#2"]
    assert _runs(made) == [("SGD", 0.5)] * 2
    assert made.labels("optimizer") == ["a:momentum", "b:momentum"]
    assert_array_equal(made.read("gradients", "a"), X.sum(0))
    assert_array_equal(made.read("updates", "a", 1), parameters["a"])


def test_updates_that_the_program_adds_itself_are_noted(record):
    with record() as made:
        _train(optax.sgd(0.5), apply=lambda old, new: jax.tree.map(jax.numpy.add, old, new))
    assert made.steps("loss") == [0, 1]
    assert "optax.apply_updates" in made.notes


def test_apply_updates_alone_ends_a_step(record):
    parameters = PARAMETERS
    with record() as made:
        for _ in range(2):
            parameters = equinox.apply_updates(parameters, jax.grad(_loss)(parameters))
    assert made.steps("updates") == made.steps("loss") == [0, 1]


def test_a_gradient_function_built_before_recording_is_reported(record):
    model = linen.Dense(2, kernel_init=linen.initializers.ones)
    variables = jax.jit(model.init)(jax.random.key(0), X)
    state = TrainState.create(apply_fn=model.apply, params=variables, tx=optax.sgd(0.5))
    built_before = jax.jit(jax.grad(lambda variables: model.apply(variables, X).sum()))
    with record() as made:
        state.apply_gradients(grads=built_before(variables))
    assert "built before recording began" in made.notes
    assert not made.entries("loss")
    for stage in ("parameters", "gradients", "updates"):
        assert made.labels(stage, root="Dense") == ["bias", "kernel"]


@pytest.mark.parametrize(("steps", "verdict"), [(1, "inconclusive"), (2, "pass")])
@pytest.mark.parametrize("by_hand", ["ab", "b"])
def test_an_update_that_nothing_shows_leaves_the_verdict_open(tmp_path, steps, verdict, by_hand):
    model, optimizer = linen.Dense(2), optax.sgd(0.1)
    for name in "ab":
        weights = model.init(jax.random.key(0), X)
        with tracediff.record(tmp_path / name):
            for _ in range(steps):
                gradients = jax.grad(lambda w: model.apply(w, X).sum())(weights)
                updates, _ = optimizer.update(gradients, optimizer.init(weights))
                if name in by_hand:
                    weights = jax.tree.map(np.add, weights, updates)
                else:
                    weights = optax.apply_updates(weights, updates)
    assert tracediff.compare(tmp_path / "a", tmp_path / "b").verdict == verdict


@pytest.mark.parametrize("share", [0, -1, 1.1])
def test_a_wrong_update_by_hand_fails_in_the_next_step(tmp_path, share):
    def by_hand(weights, updates):
        return jax.tree.map(lambda weight, update: weight + share * update, weights, updates)

    model, optimizer = linen.Dense(2), optax.sgd(0.1)
    for name, apply in (("a", lambda *given: optax.apply_updates(*given)), ("b", by_hand)):
        weights = model.init(jax.random.key(0), X)
        with tracediff.record(tmp_path / name):
            for _ in range(2):
                gradients = jax.grad(lambda w: model.apply(w, X).sum())(weights)
                weights = apply(weights, optimizer.update(gradients, optimizer.init(weights))[0])
    assert tracediff.compare(tmp_path / "a", tmp_path / "b").verdict == "fail"
