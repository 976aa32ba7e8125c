"""Faults that begin after the full steps, at a rate too small to show in any loss."""

import copy

import pytest
import torch

import tracediff
from tests.judge.loops import only_at, outcome, train

RATE = 2e-5


def forget_state(_, optimizer):
    optimizer.state.clear()


def spike(model, _):
    for weight in model.parameters():
        weight.grad *= 100


def freeze(model, _):
    model[0].weight.grad = None


def stop(model, _):
    model.zero_grad()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("fault", [forget_state, spike, freeze, stop])
def test_a_late_fault_fails_at_its_step(tmp_path, fault, dtype):
    reference = train(tmp_path / "a", steps=12, lr=RATE)
    candidate = train(
        tmp_path / "b", steps=12, lr=RATE, dtype=dtype, before_update=only_at(7, fault)
    )
    assert outcome(reference, candidate) == ("fail", "updates", 7)


def test_a_long_training_in_another_type_passes_and_is_sampled_ever_more_seldom(tmp_path):
    reference = train(tmp_path / "a", steps=200, lr=RATE)
    assert (
        outcome(reference, train(tmp_path / "b", steps=200, lr=RATE, dtype=torch.float64)) == "pass"
    )
    steps = [entry.step for entry in tracediff.open(reference) if entry.role == "weight_sample"]
    assert steps[:3] == [3, 4, 5]
    assert steps[-2:] == [184, 192]


@pytest.mark.parametrize(
    ("dtype", "verdict"), [(torch.float32, "fail"), (torch.float64, "inconclusive")]
)
def test_a_small_turn_of_an_update_is_open_only_if_rounding_has_had_a_say(tmp_path, dtype, verdict):
    def lengthen(model, _):
        for weight in model.parameters():
            weight.grad *= 1.05

    sgd = {"optimizer": torch.optim.SGD, "lr": 1e-3}
    candidate = train(tmp_path / "b", dtype=dtype, before_update=only_at(5, lengthen), **sgd)
    assert outcome(train(tmp_path / "a", **sgd), candidate) == (verdict, "updates", 5)


def test_last_weights_are_held_to_how_far_they_moved(tmp_path):
    def shrink(model):
        model[0].weight *= 0.99

    reference = train(tmp_path / "a", lr=RATE, dtype=torch.float64)
    assert outcome(reference, train(tmp_path / "b", lr=RATE, at_end=shrink)) == (
        "fail",
        "updates",
        7,
    )


def test_a_steady_rate_must_be_equal(tmp_path):
    assert outcome(train(tmp_path / "a", lr=0.01), train(tmp_path / "b", lr=0.01004))[0] == "fail"


@pytest.mark.parametrize(("decay", "verdict"), [(0.1, "pass"), (0.2, "fail")])
def test_an_average_of_the_weights_is_compared(tmp_path, decay, verdict):
    def averaging(name, dtype, decay):
        average = []

        def follow(_, model, __):
            average[:] = average or [copy.deepcopy(model)]
            for mean, weight in zip(average[0].parameters(), model.parameters(), strict=True):
                mean.lerp_(weight, decay)

        def save(_):
            torch.save(average[0].state_dict(), tmp_path / "average.pt")

        return train(tmp_path / name, dtype=dtype, after_update=follow, at_end=save)

    traces = averaging("a", torch.float32, 0.1), averaging("b", torch.float64, decay)
    assert tracediff.compare(*traces).verdict == verdict


def test_a_small_gradient_that_is_negated_is_no_rounding(tmp_path):
    class Adapted(torch.nn.Linear):
        def __init__(self, sign):
            super().__init__(32, 32, bias=False)
            self.extra, self.sign = torch.nn.Parameter(torch.randn(32, 32) / 6), sign

        def forward(self, x):
            extra = self.extra.detach() + self.sign * (self.extra - self.extra.detach())
            return super().forward(x) + 0.02 * (x @ extra)

    for name, sign in (("a", 1), ("b", -1)):
        torch.manual_seed(0)
        model = Adapted(sign)
        with tracediff.record(tmp_path / name), torch.autocast("cpu", enabled=sign < 0):
            model(torch.randn(64, 32)).float().square().mean().backward()
    assert outcome(tmp_path / "a", tmp_path / "b") == ("fail", "gradients", 0)
