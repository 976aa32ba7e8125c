"""MLX's own traps."""

from functools import partial

import mlx.core as mx
import pytest
from mlx import nn, optimizers
from mlx.core import value_and_grad as differentiate
from mlx_lm.models import cache, llama
from numpy.testing import assert_array_equal

import tracediff
from tracediff_mlx.modules import MlxModules

X = mx.array([[1.0, -2.0, 0.5], [0.25, 3.0, -1.0]])


def _loss(model, x):
    return model(x).square().sum()


def test_modules_that_are_equal_as_dicts_are_told_apart(record):
    model = nn.Sequential(nn.Identity(), nn.Dropout(0.0), nn.Identity())
    with record() as made:
        model(X)
    assert made.paths() == ["", "layers.0", "layers.1", "layers.2"]
    assert type(model.layers[0]) is nn.Identity


def test_a_subclass_that_calls_its_parent_is_one_call(record):
    class Doubled(nn.Linear):
        def __call__(self, x):
            return super().__call__(x) * 2

    with record() as made:
        y = Doubled(3, 2)(X)
    assert made.paths() == [""]
    assert_array_equal(made.read("logits", "output"), y)


def test_a_cache_is_recorded_without_its_unused_room(record):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 16, "num_attention_heads": 2}
    model = llama.Model(llama.ModelArgs("llama", num_hidden_layers=1, rms_norm_eps=1e-5, **sizes))
    caches = cache.make_prompt_cache(model)
    with record() as made:
        for tokens in ([1, 2, 3], [4]):
            model(mx.array([tokens]), cache=caches)
    lengths = [entry.shape[2] for entry in made.entries(cached=True) if entry.slot.endswith("keys")]
    assert lengths == [3, 3, 4]
    assert made.labels("inputs") == ["inputs", "inputs#2"]


def test_a_compiled_training_step_is_recorded_each_time(record):
    model, optimizer = nn.Linear(3, 2), optimizers.Adam(0.5)
    state = [model.state, optimizer.state]
    with record() as made:

        @partial(mx.compile, inputs=state, outputs=state)
        def step(x):
            optimizer.update(model, nn.value_and_grad(model, _loss)(model, x)[1])

        step(X), step(X)
    assert made.steps("gradients") == [0, 1]
    assert_array_equal(made.read("updates", "weight", 1), model.weight)
    assert "without mx.compile" in made.notes


def test_a_function_compiled_before_recording_is_recorded_and_then_compiled_again(record):
    model, runs = nn.Linear(3, 2), []
    compiled = mx.compile(lambda x: runs.append(x) or model(x))
    compiled(X)
    with record() as made:
        compiled(X)
    compiled(X)
    assert (made.paths(), len(runs)) == ([""], 2)


def test_a_layer_that_its_model_compiles_is_recorded_each_time(record):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 3)
            self._fast = mx.compile(lambda x: self.layer(x) + 1)

        def __call__(self, x):
            return self._fast(x)

    with record() as made:
        model = Model()
        model(X), model(X)
    assert made.labels("logits") == ["output", "output#2"]
    assert "a function that a module compiles" in made.notes


def test_arrays_inside_vmap_are_noted(record):
    model = nn.Linear(3, 2)
    with record() as made:
        y = mx.vmap(model)(X)
    assert mx.allclose(y, model(X))
    assert "inside mx.vmap" in made.notes


def test_plain_gradient_functions_are_recorded_under_any_name(record):
    def loss(parameters, x):
        return (x @ parameters["w"]).sum(), "auxiliary"

    with record() as made:
        (value, extra), _ = differentiate(loss)({"w": mx.ones(3)}, X)
        tracediff.step()
        mx.grad(lambda x, w: (x @ w).sum(), argnums=1)(X, mx.ones(3))
    assert (made.read("loss", "loss"), extra) == (value.item(), "auxiliary")
    assert_array_equal(made.read("parameters", "w"), mx.ones(3))
    assert_array_equal(made.read("gradients", "w"), X.sum(0))
    assert_array_equal(made.read("gradients", "argument.0", 1), X.sum(0))


def test_a_gradient_function_built_before_recording_is_reported(record, capsys):
    model, optimizer = nn.Linear(3, 2), optimizers.SGD(0.5)
    built_before = nn.value_and_grad(model, _loss)
    with record() as made:
        _, gradients = built_before(model, X)
        optimizer.update(model, gradients)
    assert "built before recording began" in made.notes
    assert "tracediff record" in capsys.readouterr().err
    assert_array_equal(made.read("gradients", "weight"), gradients["weight"])


def test_batch_statistics_are_buffers_and_kept_after_the_update(record):
    model, optimizer = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm(3)), optimizers.Adamax(0.5)
    with record() as made:
        optimizer.update(model, nn.value_and_grad(model, _loss)(model, X)[1])
    name = "layers.1.running_mean"
    assert made.entry("parameters", name).role == "buffer"
    assert name not in made.labels("gradients")
    assert_array_equal(made.read("updates", name), model.layers[1].running_mean)


def test_a_scheduled_rate_is_the_one_that_was_used(record):
    model, optimizer = nn.Linear(3, 2), optimizers.AdaDelta(optimizers.linear_schedule(1, 0, 2))
    with record() as made:
        for _ in range(2):
            optimizer.update(model, nn.value_and_grad(model, _loss)(model, X)[1])
    assert [run.settings["lr"] for run in made.trace.optimizer_runs] == pytest.approx([1, 0.5])
    assert "weight:u" in made.labels("optimizer")


def test_a_tied_module_gets_the_gradients_that_mlx_returns(record):
    shared = nn.Linear(3, 3, bias=False)
    model = nn.Sequential(shared, shared)
    with record() as made:
        _, gradients = nn.value_and_grad(model, _loss)(model, X)
    total = sum(layer["weight"] for layer in gradients["layers"])
    for name in ("layers.0.weight", "layers.1.weight"):
        assert_array_equal(made.read("gradients", name), total)


def test_a_brief_step_passes_over_inner_modules_and_a_later_full_one_does_not(record, monkeypatch):
    model, seen = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), []
    optimizer = optimizers.Adam(0.5)
    monkeypatch.setattr(MlxModules, "attributes", lambda _, module: seen.append(type(module)) or {})
    with record(steps=[0, 2]) as made:
        for _ in range(3):
            optimizer.update(model, nn.value_and_grad(model, _loss)(model, X)[1])
    assert [seen.count(kind) for kind in (nn.Sequential, nn.Linear)] == [3, 2]
    assert made.labels(step=1) == ["sampled weights", "x", "output", "loss"]
    assert made.trace.optimizer_run("", 1).settings["lr"] == 0.5
    assert made.labels(step=2) == ["sampled weights", *made.labels(step=0)]
