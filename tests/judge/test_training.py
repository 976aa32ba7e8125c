"""Training loops that are written differently, but are the same."""

import pytest
import torch
from torch import nn

import tracediff

X = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))


def train(path, loop, **options):
    torch.manual_seed(0)
    models = [nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)) for _ in range(2)]
    optimizers = [torch.optim.Adam(model.parameters(), 1e-2) for model in models]
    with tracediff.record(path):
        for _ in range(5):
            loop(models, optimizers, **options)
    return path


def accumulating(models, optimizers, *, loss_by, gradients_by):
    optimizers[0].zero_grad()
    hooks = [p.register_hook(lambda g: g / gradients_by) for p in models[0].parameters()]
    for batch in X.split(4):
        (models[0](batch).square().mean() / loss_by).backward()
    optimizers[0].step()
    for hook in hooks:
        hook.remove()


@pytest.mark.parametrize(("gradients_by", "verdict"), [(2, "pass"), (1, "fail")])
def test_dividing_the_losses_or_the_gradients(tmp_path, gradients_by, verdict):
    reference = train(tmp_path / "a", accumulating, loss_by=2, gradients_by=1)
    candidate = train(tmp_path / "b", accumulating, loss_by=1, gradients_by=gradients_by)
    report = tracediff.compare(reference, candidate)
    assert report.verdict == verdict
    assert "2 steps had only inputs, results and a loss" in str(report)


def adversarial(models, optimizers, *, freeze):
    maker, critic = models
    for optimizer, sign, other in zip(optimizers, (1, -1), (critic, maker), strict=True):
        other.requires_grad_(not freeze)
        optimizer.zero_grad()
        (sign * critic(maker(X)).mean()).backward()
        optimizer.step()
        other.requires_grad_(True)


def test_gradients_that_no_optimizer_uses(tmp_path):
    traces = (train(tmp_path / str(n), adversarial, freeze=n) for n in (False, True))
    report = tracediff.compare(*traces)
    assert report.passed
    assert "neither side updates it in this step" in str(report)


def test_a_draw_on_one_side_only_points_to_the_mode(tmp_path):
    model = nn.Sequential(nn.Linear(16, 16), nn.Dropout())
    for name, training in (("a", False), ("b", True)):
        with tracediff.record(tmp_path / name):
            model.train(training)(X)
    text = str(tracediff.compare(tmp_path / "a", tmp_path / "b"))
    assert "only the candidate draws: was it left in training mode?" in text
    assert "--no-dropout" not in text


@pytest.mark.parametrize(("rate", "passes"), [(1e-2, True), (3e-2, False)])
def test_an_update_that_widens_the_weights_is_still_judged_as_an_update(tmp_path, rate, passes):
    class Widening(torch.optim.Adam):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                gradient, weight.grad = weight.grad, None
                weight.data = weight.data.float()
                weight.grad_dtype, weight.grad = None, gradient.float()
            super().step()

    for name, dtype, lr in (("a", torch.float32, 1e-2), ("b", torch.bfloat16, rate)):
        torch.manual_seed(0)
        model = nn.Linear(16, 16).to(dtype)
        with tracediff.record(tmp_path / name):
            model(X.to(dtype)).square().mean().backward()
            Widening(model.parameters(), lr).step()
    assert tracediff.compare(tmp_path / "a", tmp_path / "b").passed is passes
