"""What every recorder captures of a training step."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.recorders.conformance.models import (
    FIRST,
    SECOND,
    X,
    gradients,
    half_square,
    in_sequence,
    linear,
    two_layers,
)

pytestmark = pytest.mark.slow

Y = X @ FIRST @ SECOND


def test_every_stage_of_a_step_is_recorded(trainer, record):
    x = trainer.tensor(X)
    with record(steps="0:2") as made:
        trainer.train(two_layers(trainer), half_square, [[x]] * 3)
    assert made.read("loss", "loss") == (Y * Y).sum() / 2
    for (name, gradient), weight in zip(gradients().items(), (FIRST, SECOND), strict=True):
        assert_array_equal(made.read("gradients", name), gradient)
        momentum = made.read("optimizer", f"{name}:momentum")
        assert_array_equal(momentum, gradient * trainer.momentum_factor)
        assert_array_equal(made.read("updates", name), weight - gradient / 8)
        assert_array_equal(made.read("parameters", name, step=1), weight - gradient / 8)
        assert made.entry("gradients", name).root == made.entry("parameters", name).root
    assert sorted(made.labels("parameters", step=1)) == sorted(gradients())
    assert made.steps("loss") == [0, 1, 2]
    assert made.labels(step=2)[:4] == ["sampled weights", "x", "output", "loss"]
    assert made.steps("activations") == made.steps("gradients") == [0, 1]
    assert "not captured" not in made.notes


def test_training_ends_at_the_same_weights_with_recording_on_and_off(trainer, record):
    steps = [[trainer.tensor(X)]] * 2
    plain = trainer.train(two_layers(trainer), half_square, steps)
    with record(activation_grads=True) as made:
        recorded = trainer.train(two_layers(trainer), half_square, steps)
    for name, weight in plain.items():
        assert recorded[name].tobytes() == weight.tobytes()
        assert made.read("updates", name, step=1).tobytes() == weight.tobytes()


def test_gradients_are_kept_summed_and_before_clipping(trainer, record):
    batches = [trainer.tensor(X), trainer.tensor(X[::-1] * 2)]
    with record() as made:
        trainer.train(two_layers(trainer), half_square, [batches, batches[:1]], clip=0.5)
    assert made.labels("loss") == ["loss", "loss#2"]
    for name, gradient in gradients().items():
        assert_array_equal(made.read("gradients", name), 5 * gradient)
    for step in (0, 1):
        norm = np.linalg.norm([entry.read() for entry in made.entries("gradients", step)])
        assert norm > 10
    clipped = [made.read("optimizer", f"{name}:momentum") for name in gradients()]
    assert_allclose(np.linalg.norm(clipped), 0.5 * abs(trainer.momentum_factor), rtol=1e-5)


def test_a_frozen_parameter_has_an_absent_gradient(trainer, record):
    with record() as made:
        trainer.train(two_layers(trainer), half_square, [[trainer.tensor(X)]], frozen=["first"])
    assert made.entry("gradients", "first.weight").absent
    assert_array_equal(made.read("gradients", "second.weight"), gradients()["second.weight"])
    assert "first.weight:momentum" not in made.labels("optimizer")


def test_gradients_of_activations_are_kept_on_request(trainer, record):
    with record(activation_grads=True) as made:
        trainer.train(two_layers(trainer), half_square, [[trainer.tensor(X)]])
    assert_array_equal(made.read("gradients", "second:output"), Y)
    assert_array_equal(made.read("gradients", "first:output"), Y @ SECOND.T)
    output = made.entry("activations", "first:output")
    assert made.entry("gradients", "first:output").origin == output.id


def test_a_recomputed_call_is_not_a_new_call(trainer, record):
    def forward(self, x):
        y = self.second(self.first(x))
        return y * y

    block = two_layers(trainer, trainer.checkpointed(forward))
    model = trainer.module(lambda self, x: self.block(x), block=block)
    with record(activation_grads=True) as made:
        trainer.train(model, lambda model, x: model(x).sum() / 2, [[trainer.tensor(X)]])
    assert made.paths() == ["", "block", "block.first", "block.second"]
    assert_array_equal(made.read("gradients", "block.first.weight"), gradients()["first.weight"])
    assert_array_equal(made.read("gradients", "block.first:output"), Y @ SECOND.T)


def _with_dropout(trainer):
    layers = {"first": linear(trainer, FIRST), "second": trainer.dropout()}
    return trainer.module(in_sequence, **layers)


def test_the_first_tensor_after_a_random_draw_is_marked(trainer, record):
    with record() as made:
        trainer.train(_with_dropout(trainer), half_square, [[trainer.tensor(X)]] * 2)
    for step in (0, 1):
        assert made.labels(step=step, after_draw=True) == ["second:output"]


def test_dropout_can_be_turned_off(trainer, record):
    with record(no_dropout=True) as made:
        trainer.train(_with_dropout(trainer), half_square, [[trainer.tensor(X)]])
    assert_array_equal(made.read("logits", "output"), X @ FIRST)
    assert not made.entries(after_draw=True)
    assert "dropout was turned off" in made.notes


_STATE = {
    "SGD": {"momentum"},
    "Adam": {"first_moment", "second_moment"},
    "AdamW": {"first_moment", "second_moment"},
    "Adafactor": {"second_moment_rows", "second_moment_columns"},
    "Lion": {"first_moment"},
    "RMSprop": {"second_moment"},
}


def test_optimizers_share_one_vocabulary(trainer, optimizer, record):
    model = linear(trainer, FIRST[:, :2].copy())
    with record() as made:
        trainer.train(model, half_square, [[trainer.tensor(X)]] * 2, optimizer)
    state = {entry.slot: entry for entry in made.entries("optimizer", step=1, path="weight")}
    assert state.keys() == _STATE[optimizer]
    run = made.trace.optimizer_runs[0]
    assert (run.type, run.settings["lr"], list(run.parameters)) == (optimizer, 0.125, ["weight"])
    if optimizer == "Adafactor":
        shapes = state["second_moment_rows"].shape, state["second_moment_columns"].shape
        assert shapes == ((3,), (2,))
    if optimizer in ("Adam", "AdamW"):
        assert [run.settings[key] for key in ("beta1", "beta2", "eps")] == [0.9, 0.999, 1e-8]
        assert isinstance(run.settings["bias_correction"], bool)
        assert_array_equal(made.read("optimizer", "step", step=1), np.int64(2), strict=True)
    if optimizer == "AdamW":
        assert run.settings["weight_decay"] > 0
