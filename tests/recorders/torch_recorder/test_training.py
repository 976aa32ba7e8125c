"""PyTorch's own traps in a training step."""

import pytest
import torch
from numpy.testing import assert_array_equal
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.recorders.torch_recorder.test_calls import Model, X, tiny_gpt


def test_a_tied_parameter_is_recorded_under_both_names(record):
    model, tokens = tiny_gpt(), torch.tensor([[1, 2, 3]])
    optimizer = torch.optim.AdamW(model.parameters())
    with record() as made:
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
    for name in ("transformer.wte.weight", "lm_head.weight"):
        assert_array_equal(made.read("gradients", name), model.lm_head.weight.grad)
        assert_array_equal(made.read("updates", name), model.lm_head.weight.detach())
        assert f"{name}:first_moment" in made.labels("optimizer")


def test_an_unused_parameter_has_an_absent_gradient(record):
    model = Model()
    model.unused = nn.Linear(1, 1, bias=False)
    with record() as made:
        model(X).sum().backward()
    assert made.labels("gradients", absent=True) == ["unused.weight"]


def test_autograd_grad_is_a_loss_too(record):
    model = nn.Linear(3, 1)
    with record() as made:
        loss = model(X).sum()
        (gradient,) = torch.autograd.grad(loss, [model.weight])
    assert made.read("loss", "loss") == loss.item()
    assert_array_equal(made.read("gradients", "weight"), gradient)


def test_torch_func_gradients_have_their_parameters_names(record):
    model = nn.Linear(3, 1)
    with record() as made:
        differentiate = torch.func.grad(lambda p: torch.func.functional_call(model, p, X).sum())
        gradients = differentiate(dict(model.named_parameters()))
    assert_array_equal(made.read("gradients", "weight"), gradients["weight"].detach())


def test_an_activation_s_gradient_survives_a_change_in_place(record):
    model = Model()
    with record(activation_grads=True) as made:
        model(X).sum().backward()
    active = made.read("activations", "body.0:output") > 0
    assert_array_equal(made.read("gradients", "body.0:output"), 2 * active)


def test_a_gradient_that_never_comes_to_a_changed_view_is_noted(record):
    with record(activation_grads=True) as made:
        Model()(X[None]).sum().backward()
    assert "body.0:output" not in made.labels("gradients")
    assert "no gradient was captured for body.0:output" in made.notes


def test_reentrant_checkpointing_makes_no_new_calls_or_losses(record):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.Sequential(nn.Linear(3, 3), nn.Tanh())

        def forward(self, x):
            return checkpoint(self.block, x, use_reentrant=True)

    model = Checkpointed()
    with record(activation_grads=True) as made:
        (model(X.clone().requires_grad_()) * 3).sum().backward()
    assert made.paths() == ["", "block", "block.0", "block.1"]
    assert made.labels("loss") == ["loss"]
    assert_array_equal(made.read("gradients", "block.0.weight"), model.block[0].weight.grad)
    assert_array_equal(made.read("gradients", "block.1:output"), torch.full((2, 3), 3.0))


def test_a_layer_that_is_recomputed_through_forward_is_no_model_of_its_own(record):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = Model()

        def forward(self, x):
            return checkpoint(self.layer.forward, x, use_reentrant=False)

    model = Checkpointed()
    with record() as made:
        model(X).sum().backward()
    assert made.labels("gradients") == ["layer.body.0.weight", "layer.body.0.bias"]


def _scaled_step(model, optimizer, scaler, x):
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        loss = model(x).float().sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    return loss


def test_a_gradient_scaler_s_factor_is_taken_out(record):
    model = nn.Linear(3, 1)
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu", 1024.0)
    with record(activation_grads=True) as made:
        loss = _scaled_step(model, optimizer, scaler, X)
    assert made.read("loss", "loss") == loss.item()
    assert_array_equal(made.read("gradients", "weight"), X.sum(0, keepdim=True))
    assert_array_equal(made.read("gradients", "output"), torch.ones(2, 1))
    assert made.call("").precision == "float16"


def test_an_update_that_the_scaler_skips_still_ends_the_step(record):
    model = nn.Linear(3, 1)
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu", 2.0**14)
    with record() as made:
        for x in (X * 100, X):
            _scaled_step(model, optimizer, scaler, x)
    assert (made.steps("loss"), made.steps("updates")) == ([0, 1], [1])
    assert "skipped the update of step 0" in made.notes


@pytest.mark.parametrize("kernel", ["foreach", "fused"])
def test_every_optimizer_kernel_is_recorded(record, kernel):
    model = nn.Linear(3, 1)
    optimizer = torch.optim.AdamW(model.parameters(), **{kernel: True})
    with record() as made:
        model(X).sum().backward()
        optimizer.step()
    state = optimizer.state[model.weight]
    assert_array_equal(made.read("optimizer", "weight:second_moment"), state["exp_avg_sq"])
    assert made.read("optimizer", "step") == 1


def test_two_optimizers_make_one_step_and_unknown_state_keeps_its_name(record):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    optimizers = torch.optim.Adadelta(model[0].parameters()), torch.optim.SGD(model[1].parameters())
    with record() as made:
        for _ in range(2):
            model(X).square().sum().backward()
            for optimizer in optimizers:
                optimizer.step()
    assert made.steps("updates") == [0, 1]
    assert made.labels("updates", 1).count("1.weight") == 1
    assert_array_equal(made.read("updates", "1.bias", 1), model[1].bias.detach())
    assert_array_equal(made.read("updates", "1.running_mean", 1), model[1].running_mean)
    assert "0.weight:acc_delta" in made.labels("optimizer")


def test_parameters_outside_any_module_are_named_by_position(record):
    weight = torch.ones(3, requires_grad=True)
    with record() as made:
        optimizer = torch.optim.SGD([weight], lr=1.0)
        for _ in range(2):
            optimizer.zero_grad()
            (X @ weight).sum().backward()
            nn.utils.clip_grad_value_([weight], 1.0)
            optimizer.step()
    assert_array_equal(made.read("parameters", "parameter.0"), torch.ones(3))
    assert_array_equal(made.read("gradients", "parameter.0"), X.sum(0))
    assert_array_equal(made.read("updates", "parameter.0", 1), weight.detach())


def test_an_optimizer_that_wraps_another_is_one_update(record):
    class Counting(torch.optim.SGD):
        def step(self):
            return super().step()

    model = nn.Linear(3, 1)
    with record() as made:
        torch.optim.SGD(model.parameters())
        model(X).sum().backward()
        Counting(model.parameters(), momentum=0.5).step()
    assert made.labels("optimizer") == ["weight:momentum", "bias:momentum"]
    assert len(made.trace.optimizer_runs) == 1
