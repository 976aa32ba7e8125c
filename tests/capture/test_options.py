"""What the options of a recording keep and leave out."""

import pytest
import torch
from torch import nn

import tracediff

X = torch.ones(2, 3)


def _model():
    return nn.Sequential(nn.Sequential(nn.Linear(3, 3), nn.Tanh()), nn.Linear(3, 1))


def _train(steps, after_update=lambda: None):
    model = _model()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        model(X).sum().backward()
        optimizer.step()
        after_update()
    return model


def _paths(made, stage):
    return sorted({entry.path for entry in made.entries(stage)})


@pytest.mark.parametrize(
    ("options", "modules", "weights"),
    [
        ({"include": ["0"]}, ["0", "0.0", "0.1"], ["0.0.bias", "0.0.weight"]),
        ({"include": "0", "exclude": ["*.1", "*.bias"]}, ["0", "0.0"], ["0.0.weight"]),
        ({"exclude": ["0"]}, ["1"], ["1.bias", "1.weight"]),
        ({"depth": 1}, ["0", "1"], ["0.0.bias", "0.0.weight", "1.bias", "1.weight"]),
    ],
)
def test_filters_choose_modules_and_always_keep_the_model_s_ends(record, options, modules, weights):
    with record(**options) as made:
        _train(1)
    assert _paths(made, "activations") == modules
    for stage in ("parameters", "gradients", "updates"):
        assert _paths(made, stage) == weights
    assert (made.labels("inputs"), made.labels("logits")) == (["input"], ["output"])


def test_stages_can_be_chosen(record):
    with record(stages=["loss", "Updates"]) as made:
        _train(1)
    assert {entry.stage for entry in made.trace} == {"loss", "updates"}


@pytest.mark.parametrize(
    ("steps", "in_full"),
    [(None, [0, 1, 2]), ("all", [0, 1, 2, 3, 4]), (":2, 4", [0, 1, 4]), ("3:", [3, 4])],
)
def test_only_the_chosen_steps_are_kept_in_full(record, steps, in_full):
    with record(steps=steps) as made:
        _held = _train(5)  # A model that has been freed has no last weights.
    for stage in ("inputs", "logits", "loss"):
        assert made.steps(stage) == [0, 1, 2, 3, 4]
    for stage in ("parameters", "activations", "gradients", "optimizer"):
        assert made.steps(stage) == in_full
    weights = made.entries("updates", step=None, role="parameter")
    assert {entry.step for entry in weights} == {*in_full, 4}


def test_an_update_followed_by_step_is_one_step(record):
    with record() as made:
        _train(2, after_update=tracediff.step)
    assert made.steps("loss") == [0, 1]


def test_what_is_logged_after_an_update_belongs_to_its_step(record):
    with record() as made:
        _train(2, after_update=lambda: tracediff.log("rate", 1))
    assert [entry.step for entry in made.entries(name="rate", step=None)] == [0, 1]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"include": ["encoder"]}, "no module's path matches --include encoder. The paths are 0,"),
        ({"stages": ["gradients"]}, "Check --stage, --steps and --exclude"),
        ({"steps": "5", "stages": ["activations"]}, "Check --stage, --steps and --exclude"),
    ],
)
def test_options_that_leave_nothing_are_an_error_that_says_why(record, options, reason):
    with pytest.raises(tracediff.TracediffError, match=reason), record(**options) as made:
        _model()(X)
    assert not made.path.exists()


def test_a_program_that_calls_no_module_is_told_so(record):
    with pytest.raises(tracediff.TracediffError, match="called no model"), record(no_dropout=True):
        _model()
