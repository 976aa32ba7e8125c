import copy
from functools import partial

import jax
import mlx.core as mx
import numpy as np
import pytest
import torch

import tracediff

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def recorded(path, run):
    with tracediff.record(path):
        result = run()
    return result, {entry.name: entry for entry in tracediff.open(path)}


def calls(path):
    return list(tracediff.open(path).calls.values())


def scale(x, by=2):
    return x * by


class Launcher:
    def __getitem__(self, grid):
        return lambda x, out: np.multiply(x, np.prod(grid), out=out).size and None


@pytest.mark.parametrize("tensor", [np.array, torch.tensor, mx.array, jax.numpy.asarray])
def test_arguments_and_results_of_every_framework(tmp_path, tensor):
    result, entries = recorded(tmp_path, lambda: tracediff.kernel(scale)(tensor(X), by=3))
    assert np.array_equal(result, 3 * X)
    assert [(name, entry.stage) for name, entry in entries.items()] == [
        ("scale:input", "inputs"),
        ("scale:output", "logits"),
        *[("result", "results")] * (tensor is not np.array),
    ]
    assert np.array_equal(entries["scale:output"].read(), 3 * X)
    assert calls(tmp_path)[0].settings == {"argument.by": 3}


def test_a_launcher_with_no_name_and_no_plain_call(tmp_path):
    out = np.full_like(X, np.nan)
    _, entries = recorded(tmp_path, lambda: tracediff.kernel(Launcher())[2, 4](X, out))
    assert np.isnan(entries["Launcher:input.1"].read()).all()
    assert np.array_equal(entries["Launcher:output.changed.1"].read(), 8 * X)
    assert len(entries) == 3
    assert calls(tmp_path)[0].settings == {"launch.grid": [2, 4]}


@pytest.mark.parametrize("tensor", [np.array, torch.tensor, mx.array])
def test_an_input_is_kept_as_it_was_before_the_call(tmp_path, tensor):
    def negate(x):
        x[...] = -x

    _, entries = recorded(tmp_path, lambda: tracediff.kernel(negate)(tensor(X)))
    assert np.array_equal(entries["negate:input"].read(), X)
    assert np.array_equal(entries["negate:output.changed.x"].read(), -X)


def test_arguments_are_named_by_the_function_inside_a_launcher(tmp_path):
    class Autotuner:
        fn = type("Jitted", (), {"fn": staticmethod(scale)})()

        def __getitem__(self, grid):
            return scale

    _, entries = recorded(tmp_path, lambda: tracediff.kernel(Autotuner())[lambda meta: 1](X, X))
    assert list(entries) == ["scale:input", "scale:input.by", "scale:output"]


def test_outside_a_recording_it_is_the_function():
    class Owner:
        @tracediff.kernel(name="twice")
        def method(self, x):
            return 2 * x

    assert Owner().method(4) == 8
    assert copy.copy(tracediff.kernel(scale))(2) == 4
    assert tracediff.kernel(partial(scale, by=5)).keywords == {"by": 5}
    with tracediff.case(seed=0):
        assert tracediff.kernel(scale).__name__ == "scale"


def test_what_cannot_be_called_is_refused():
    with pytest.raises(tracediff.TracediffError, match="name="):
        tracediff.kernel("attention")


def test_cases_nest_and_spell_out_what_is_not_simple(tmp_path):
    with tracediff.record(tmp_path), tracediff.case(dtype=np.float32, bias=None):
        with tracediff.case(shape=X.shape):
            tracediff.kernel(scale)(X)
        tracediff.kernel(scale)(X)
    outer = {"dtype": "float32", "bias": "None"}
    assert [call.case for call in calls(tmp_path)] == [outer | {"shape": [2, 3]}, outer]


def test_every_step_of_a_kernel_is_kept(tmp_path):
    with tracediff.record(tmp_path):
        for _ in range(6):
            tracediff.kernel(scale)(X)
            tracediff.step()
    assert [call.step for call in calls(tmp_path)] == list(range(6))


def test_an_exception_leaves_the_next_call_a_root(tmp_path):
    with tracediff.record(tmp_path):
        with pytest.raises(TypeError):
            tracediff.kernel(scale)(X, None)
        tracediff.kernel(scale)(X)
    assert [call.parent for call in calls(tmp_path)] == [None, None]


def test_under_jax_jit(tmp_path):
    _, entries = recorded(tmp_path, lambda: jax.jit(lambda x: tracediff.kernel(scale)(x) + 1)(X))
    assert np.array_equal(entries["scale:output"].read(), 2 * X)


def test_under_torch_compile_in_one_graph(tmp_path):
    @tracediff.kernel
    def add_one(x):
        x.add_(1)

    class Model(torch.nn.Module):
        def forward(self, x):
            y = x * 2
            add_one(y)
            return y

    def run():
        return torch.compile(Model(), backend="eager", fullgraph=True)(torch.tensor(X))

    result, entries = recorded(tmp_path, run)
    assert np.array_equal(result, 2 * X + 1)
    assert np.array_equal(entries["add_one:input"].read(), 2 * X)
    assert np.array_equal(entries["add_one:output.changed.x"].read(), 2 * X + 1)


def test_a_model_inside_a_kernel_keeps_its_gradients(tmp_path):
    model = torch.nn.Linear(3, 1)
    run = tracediff.kernel(lambda x: model(x).sum(), name="loss_of")
    recorded(tmp_path, lambda: run(torch.tensor(X)).backward())
    gradients = [entry.name for entry in tracediff.open(tmp_path) if entry.stage == "gradients"]
    assert gradients == ["loss_of:output", "weight", "bias"]
