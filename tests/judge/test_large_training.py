"""Rounding that only models of real size show."""

import pytest
import torch
from torch import nn

import tracediff
from tests.judge.loops import outcome

pytestmark = pytest.mark.slow

OPTIMIZERS = [torch.optim.AdamW, torch.optim.SGD]


def in_a_loop(squares):
    """As MLX sums on a CPU. PyTorch's several such loops lose a tenth as much."""
    return float(squares.flatten().numpy().cumsum()[-1])


def clipped(path, optimizer, total=lambda x: float(x.double().sum()), limit=0.1, last_factor=1):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(*x) for x in ((64, 1024), (1024, 2048), (2048, 64))))
    optimizer = optimizer(model.parameters(), 0.01 if optimizer is torch.optim.SGD else 1e-4)
    with tracediff.record(path):
        for x in torch.randn(2, 16, 64):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            norm = sum(total(weight.grad.square()) for weight in model.parameters()) ** 0.5
            for weight in model.parameters():
                weight.grad *= limit / norm
            model[2].weight.grad *= last_factor
            optimizer.step()
    return path


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_clipping_may_lose_what_a_long_float32_sum_loses_and_no_more(tmp_path, optimizer):
    reference = clipped(tmp_path / "reference", optimizer, limit=10)
    assert outcome(reference, clipped(tmp_path / "a", optimizer, in_a_loop, 10)) == "pass"
    stage = "updates" if optimizer is torch.optim.SGD else "optimizer"
    for name, fault in {"all": {"limit": 10.2}, "one": {"limit": 10, "last_factor": 1.002}}.items():
        found = outcome(reference, clipped(tmp_path / name, optimizer, **fault))
        assert found == ("fail", stage, 0)


class LayerScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.full((1024, 1), 1e-6))
        self.register_buffer("running_var", torch.ones(1024))
        self.spoiled = None

    def forward(self, x):
        y = self.gain * x
        if self.spoiled and self.gain.abs().max() > 1e-4:
            y[self.spoiled] *= -1
        return y.half()


def scaled(path, last, spoiled=None):
    """The first channel's gradient cancels but for the rounding of `last`."""
    model, x = LayerScale(), torch.randn(1024, 64, generator=torch.Generator().manual_seed(0))
    model.spoiled, x[0] = spoiled, torch.tensor([1, -1] * 31 + [1, -last])
    optimizer = torch.optim.Adam(model.parameters())
    with tracediff.record(path):
        for _ in range(2):
            optimizer.zero_grad()
            model(x.half()).float().sum().backward()
            optimizer.step()
    return path


def test_a_gain_that_adam_moved_the_other_way_turns_its_channel(tmp_path):
    reference = scaled(tmp_path / "reference", 1 + 2**-10)
    assert outcome(reference, scaled(tmp_path / "a", 1 - 2**-11)) == "pass"
    wrong = scaled(tmp_path / "b", 1 + 2**-10, spoiled=7)
    assert outcome(reference, wrong) == ("fail", "logits", 1)
