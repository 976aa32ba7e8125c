"""Results, weights and boundaries, each of which one of the judge's numbers is there for."""

import numpy as np
import pytest
import torch
from torch import nn

import tracediff
from tests.judge.controls.pairs import (
    HALF,
    VALUES,
    Code,
    leaking,
    of_models,
    randn,
    seeded,
    verdict,
)
from tests.toys import after, compared, net, tokens

pytestmark = pytest.mark.slow


def of_results(folder, reference, candidate, dtype=torch.float32):
    for name, finish, own in (("a", reference, torch.float32), ("b", candidate, dtype)):
        model = net().to(own)
        with tracediff.record(folder / name), torch.no_grad():
            finish(model(tokens())).tolist()
    return verdict(folder / "a", folder / "b")


def test_a_float32_result_may_be_worked_out_another_way(tmp_path):
    softmax = lambda y: (y + 100).softmax(-1)  # noqa: E731
    assert of_results(tmp_path, lambda y: y.softmax(-1), softmax) == "pass"


class Gated(nn.Module):
    def __init__(self, gate):
        super().__init__()
        self.weight, self.gate = nn.Parameter(torch.linspace(0.5, 1.5, 32)), gate

    def forward(self, x):
        return x + self.gate * self.weight * x.flip(-1)


def test_a_slightly_wrong_weight_is_in_no_other_form(tmp_path):
    model = nn.Sequential(Gated(1e-3), nn.Tanh())
    model[0].spare = nn.Parameter(torch.ones(1))

    def plant(port):
        port[0].weight.mul_(1.01)
        del port[0].spare

    assert of_models(tmp_path, model, randn(16, 32), change=plant) == "fail"


def test_a_small_fault_that_a_norm_takes_out_is_no_other_boundary(tmp_path):
    class Normed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Linear(32, 32)

        def forward(self, x):
            return nn.functional.normalize(self.first(x))

    model = nn.Sequential(seeded(Normed), nn.Tanh())
    plant = lambda port: after(port[0].first, lambda y: (1 + 0.01) * y)  # noqa: E731
    assert of_models(tmp_path, model, randn(16, 32), change=plant) == "fail"


class Weak(nn.Module):
    def __init__(self, gate):
        super().__init__()
        self.before, self.inner, self.gate = torch.tanh, Code(lambda x: 1 + gate * x), gate

    def forward(self, x):
        return self.inner(self.before(x))


def test_a_consumer_that_only_damps_a_fault_does_not_vouch(tmp_path):
    model = nn.Sequential(Weak(0.1), nn.Tanh())
    plant = lambda port: setattr(port[0], "before", lambda x: leaking(0.2)(x.tanh()))  # noqa: E731
    assert of_models(tmp_path, model, randn(16, 32), HALF, plant) != "pass"


@pytest.mark.parametrize("power", [lambda y: y**4, lambda y: (y * y) * (y * y)], ids=["pow", "mul"])
def test_a_power_multiplies_a_results_error(tmp_path, power):
    twice = lambda y: power(power(y))  # noqa: E731
    assert of_results(tmp_path, twice, twice, HALF) == "pass"


@pytest.mark.parametrize("fault", [lambda y: 1.5 * y, leaking(0.5)], ids=["scaled", "mixed"])
def test_a_fault_after_a_power_does_not_pass(tmp_path, fault):
    assert of_results(tmp_path, lambda y: y**16, lambda y: fault(y**16), HALF) != "pass"


def test_a_result_may_round_at_each_of_its_sums(tmp_path):
    looped = lambda y: sum(y.abs().flatten(1)[:, :160].unbind(1))  # noqa: E731
    assert of_results(tmp_path, looped, looped, HALF) == "pass"


def test_a_small_mean_in_bfloat16_is_not_taken_for_zero(tmp_path):
    sides = lambda y: y.abs().mean() / 20, lambda y: y.abs().mean() / 5
    assert of_results(tmp_path, *sides, HALF) == "fail"


def test_each_side_may_work_out_a_table_for_its_result(tmp_path):
    def by_table(dtype):
        table = np.sin(1500 * np.linspace(0, 1, 40).astype(dtype))
        return lambda y: y * torch.tensor(table).float()

    assert of_results(tmp_path, by_table(np.float64), by_table(np.float32)) == "pass"


def test_a_weight_whose_error_shows_in_its_result_is_in_no_other_form(tmp_path):
    model, plant = nn.Sequential(Gated(0.1), nn.Tanh()), lambda port: port[0].weight.mul_(1.45)
    assert of_models(tmp_path, model, randn(16, 32), HALF, plant) == "fail"


def test_a_wrong_gain_in_a_weak_branch_is_no_other_form(tmp_path):
    def scale_gain(model):
        model.gain.mul_(1.1)

    class Gained(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.linspace(0.5, 1.5, 64))

        def forward(self, x):
            return x + 0.01 * self.gain * x.tanh()

    report = compared(
        tmp_path, scale_gain, torch.bfloat16, Gained(), [torch.tensor(VALUES).float()]
    )
    assert (report.verdict, report.first_divergence.reference) == ("fail", "gain")


def test_a_few_wrong_rows_are_no_other_boundary(tmp_path):
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Tanh()

        def forward(self, x):
            return self.first(x)[:56].sum(0)

    def spoil(model):
        after(model.first, lambda y: torch.cat([y[:56], y[56:].flip(1)]))

    assert (
        compared(tmp_path, spoil, model=Pooled(), args=[torch.tensor(VALUES).float()]).verdict
        == "fail"
    )


def test_the_consumer_of_another_boundary_has_a_deep_models_rounding(tmp_path):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last, self.between = Code(torch.tanh), Code(torch.sin), torch.clone

        def forward(self, x):
            return self.last(self.between(self.first(x)) + x)

    def move_scale(port):
        port.first.function, port.between = lambda x: 3 * x.tanh(), lambda y: (y + 30) / 3 - 10

    assert (
        of_models(
            tmp_path, nn.Sequential(Scaled()), randn(16, 32), change=lambda p: move_scale(p[0])
        )
        == "pass"
    )
