"""A brief step is followed less closely, and must still keep all that it promises."""

import pytest
import torch
from numpy.testing import assert_array_equal
from torch import nn
from torch.overrides import _get_current_function_mode_stack

import tracediff
from tracediff.trace.operations import Graph
from tracediff_torch.modules import TorchModules

X = torch.arange(6.0).reshape(2, 3)


class Doing(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def forward(self, x):
        self.action(x)
        return x


def network(*layers):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), *layers, nn.Linear(4, 2))


def train(model, steps=5):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(X).square().sum().backward()
        tracediff.log("norm", nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()


def test_it_keeps_inputs_results_loss_and_settings_and_changes_nothing(record):
    train(plain := network(nn.Dropout()))
    model = network(nn.Dropout())
    with record() as made:
        train(model)
    assert made.paths(step=3) == [""]
    assert made.labels(step=3) == ["sampled weights", "input", "output", "loss", "norm"]
    assert made.entry("logits", "output", step=3).after_draw
    assert made.trace.optimizer_run("0.weight", 3).settings["lr"] == 0.1
    assert_array_equal(made.read("updates", "0.weight", step=4), plain[0].weight.detach())


def test_inner_modules_are_not_looked_at(record, monkeypatch):
    model, seen = network(), []
    monkeypatch.setattr(TorchModules, "attributes", lambda _, module: seen.append(module) or {})
    with record(steps=[0]):
        train(model, steps=3)
    assert seen == [model, *model, model, model]


def test_what_an_inner_module_logs_is_kept_and_is_not_the_models(record):
    with record() as made:
        train(network(Doing(lambda x: tracediff.log("inside", x))))
    assert made.entry("activations", "inside", step=2).call is not None
    assert made.entry("activations", "inside", step=3).call is None


def test_a_full_step_after_brief_ones_has_everything(record):
    with record(steps=[0, 4]) as made:
        train(network(nn.Tanh()))
    assert made.labels(step=4) == ["sampled weights", *made.labels(step=0)]
    output = made.entry("activations", "1:output", step=4)
    assert Graph(made.trace).maker(output).name == "tanh"


def test_a_clipped_norm_keeps_its_line(record):
    with record() as made:
        train(network())
    maker = Graph(made.trace).maker(made.entry("activations", "norm", step=3))
    assert "clip_grad_norm_" in maker.lines[0].text


def test_loose_parameters_have_the_same_numbers_whichever_steps_are_kept(record):
    first, second = (torch.ones(size, requires_grad=True) for size in (1, 2))
    optimizers = {tensor: torch.optim.SGD([tensor]) for tensor in (first, second)}
    with record(steps=[1]) as made:
        for tensor in (first, second):
            tensor.sum().backward()
            optimizers[tensor].step()
    assert made.labels("updates", step=1) == ["parameter.1"]


@pytest.mark.parametrize("step", [0, 1], ids=["full", "brief"])
def test_an_error_inside_leaves_operations_watched_and_no_mode_behind(record, step):
    with record(steps=[0, 2]) as made:
        for _ in range(step):
            tracediff.step()
        with pytest.raises(ZeroDivisionError):
            network(Doing(lambda _: 1 / 0))(X)
        for _ in range(2 - step):
            tracediff.step()
        network(nn.Tanh())(X)
    assert Graph(made.trace).maker(made.entry("activations", "1:output", step=2)).name == "tanh"
    assert not _get_current_function_mode_stack()


def test_a_model_that_follows_a_compiled_one_is_not_taken_for_part_of_it(record):
    broken, other = network(Doing(torch.compiler.disable(lambda x: nn.Tanh()(x)))), nn.Linear(3, 1)
    with record(steps=[0]) as made, torch.no_grad():
        run = torch.compile(lambda x: broken(x) + 1, backend="eager")
        for _ in range(3):
            run(X)
            other(X)
            tracediff.step()
    roots = [call.type for call in made.trace.calls.values() if call.step == 2]
    assert roots == ["Sequential", "Linear"]
