"""Keras's own loops, on its PyTorch and JAX back ends."""

from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

from tests.recorders.keras_recorder.data import LABELS, ROWS, initial
from tracediff.pipeline import result_of

pytestmark = pytest.mark.slow

each_backend = pytest.mark.parametrize("backend", ["torch", "jax"])
TRAINED = ["conv.kernel", "conv.bias", "norm.gamma", "norm.beta", "head.kernel", "head.bias"]


def compared(reference, candidate):
    return result_of(reference.path, [candidate.path]).worst


def passes(*sides):
    return all(compared(*pair).judgement.verdict == "pass" for pair in (sides, sides[::-1]))


def returned(made):
    with np.load(f"{made.path}.npz") as arrays:
        return list(arrays.values())


@pytest.mark.parametrize("name", ["convnet", "half", "gathered", "evaluate"])
def test_one_back_end_passes_against_the_other(recorded, name):
    assert passes(recorded("torch", name), recorded("jax", name))


@each_backend
def test_fit_is_recorded_under_the_names_of_keras(recorded, backend):
    made = recorded(backend, "convnet")
    assert made.paths() == ["", "conv", "norm", "flat", "head", ""]
    assert made.labels("inputs") == ["inputs", "y_true"]
    assert sorted(made.labels("gradients")) == sorted(TRAINED)
    moments = [f"{name}:{slot}_moment" for name in TRAINED for slot in ("first", "second")]
    assert sorted(made.labels("optimizer")) == sorted([*moments, "step"])
    names = [*TRAINED[:4], "norm.moving_mean", "norm.moving_variance", *TRAINED[4:]]
    for number, (name, last) in enumerate(zip(names, returned(made), strict=True)):
        assert_array_equal(made.read("parameters", name), initial(last.shape, number, name))
        assert_array_equal(made.read("updates", name, step=1), last)
    run = made.trace.optimizer_runs[0]
    assert (run.type, run.settings["eps"], run.settings["global_clipnorm"]) == ("AdamW", 1e-7, 0.5)
    assert made.trace.environment["keras_backend"] == backend


def test_training_ends_at_the_same_bits_with_recording_on_and_off(recorded):
    on, off = (returned(recorded("torch", name)) for name in ("convnet", "unrecorded-convnet"))
    assert [weight.tobytes() for weight in on] == [weight.tobytes() for weight in off]


def test_a_layer_of_a_graph_is_blamed_at_the_line_that_made_it(recorded):
    sides = recorded("jax", "convnet"), recorded("torch", "other-eps")
    first = compared(*sides).first_divergence
    assert (first.reference, first.kind) == ("norm", "eps")
    for made in sides:
        file, _, line = made.call("norm").source.rpartition(":")
        assert "BatchNormalization(" in Path(file).read_text().splitlines()[int(line) - 1]


@pytest.mark.parametrize("name", ["mlp", "fused"])
def test_keras_passes_against_plain_pytorch(recorded, record, name):
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4))
    for number, weight in enumerate(model.parameters()):
        weight.data = torch.tensor(initial(weight.shape[::-1], number).T.copy())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    with record() as made:
        for rows, labels in zip(*(torch.tensor(x).split(4) for x in (ROWS, LABELS)), strict=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(rows), labels).backward()
            optimizer.step()
    assert passes(made, recorded("torch", name))


@each_backend
def test_the_loss_scale_is_taken_out(recorded, backend):
    plain, half = recorded("torch", "mlp"), recorded(backend, "half")
    for stage, name in (("loss", "loss"), ("gradients", "last.bias")):
        assert_allclose(half.read(stage, name), plain.read(stage, name), atol=5e-3)
    assert half.call("first").precision == "float16"
    assert passes(plain, half)


@each_backend
def test_a_step_that_overflows_keeps_no_gradients(recorded, backend):
    made = recorded(backend, "overflow")
    assert "skipped the update of step 0" in made.notes
    assert made.labels("gradients") == made.labels("updates") == []


@each_backend
def test_accumulated_batches_make_one_step(recorded, backend):
    made = recorded(backend, "gathered")
    assert made.labels("loss", role="loss") == ["loss", "loss#2"]
    moved = made.read("parameters", "last.bias") - made.read("updates", "last.bias")
    assert_allclose(moved, 0.01 * made.read("gradients", "last.bias"), atol=1e-7)


def test_the_metrics_of_evaluate_are_compared(recorded):
    made = recorded("jax", "evaluate")
    assert_allclose([made.read("results", name) for name in ("loss", "accuracy")], returned(made))
    first = compared(made, recorded("torch", "other-metric")).first_divergence
    assert (first.stage, first.reference) == ("results", "accuracy")


def test_runs_that_only_build_a_model_are_left_out(recorded):
    symbolic, dummy = recorded("jax", "tag"), recorded("torch", "tag-after-dummy")
    for made in (symbolic, dummy):
        assert made.labels("logits") == ["output"]
        assert made.labels("activations", role="named") == ["states"]
        assert_array_equal(made.read("parameters", "embed.embeddings"), initial((10, 8), 0))
    assert "the call that built a Keras model was left out" in dummy.notes
    assert passes(symbolic, dummy)


def test_a_first_run_stays_if_any_of_its_weights_do(recorded):
    assert recorded("torch", "run-twice").labels("logits") == ["output", "output#2"]


def test_layers_and_pytorch_modules_may_hold_each_other(recorded):
    made = recorded("torch", "in-torch-model")
    assert made.paths() == ["", "0", "0.first", "0.last", "1", "2", "2.wrapped", "2.wrapped.module"]
    assert made.labels("gradients") == [
        *("0.first.kernel", "0.first.bias", "0.last.kernel", "0.last.bias", "1.weight", "1.bias"),
        *("2.wrapped.module.weight", "2.wrapped.module.bias"),
    ]


def test_jit_compile_on_pytorch_is_ignored_with_a_note(recorded):
    made, plain = recorded("torch", "compiled"), recorded("torch", "mlp")
    assert "torch.compile was turned off" in made.notes
    assert made.labels() == plain.labels()
    assert not plain.notes


def test_another_back_end_gets_a_note(recorded):
    assert "not recorded on its tensorflow back end" in recorded("torch", "another-backend").notes
