"""The first divergence of a forward pass, and what follows from it."""

import pytest
import torch
from torch import nn

import tracediff
from tests.toys import after, compared, net, run, statuses, tokens

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_correct_port_passes(tmp_path, dtype):
    report = compared(tmp_path, dtype=dtype, model=net(depth=24))
    assert report.passed
    assert report.first_divergence is None


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_innermost_call_is_blamed_and_the_rest_inherit(tmp_path, dtype):
    report = compared(tmp_path, lambda m: after(m.blocks[1].up, lambda y: 1.3 * y), dtype)
    first, found = report.first_divergence, statuses(report)
    assert (first.stage, first.step, first.reference) == ("activations", 0, "blocks.1.up")
    assert [name for name, status in found.items() if status == "fail"] == ["blocks.1.up:output"]
    assert (found["blocks.1.up:input"], found["output"]) == ("pass", "inherited")


def test_a_wrong_input_is_blamed_on_the_callers_line(tmp_path):
    first = compared(
        tmp_path, lambda m: setattr(m.blocks[1], "function", torch.relu)
    ).first_divergence
    assert first.reference == "blocks.1"
    file, line = first.source.rsplit(":", 1)
    with open(file) as source:  # noqa: PTH123
        assert "self.function(" in source.readlines()[int(line) - 1]


def test_different_inputs_come_before_different_weights(tmp_path):
    traces = run(tmp_path / "a", net(), tokens()), run(tmp_path / "b", net(seed=1), tokens(seed=1))
    first = tracediff.compare(*traces).first_divergence
    assert (first.stage, first.reference, first.kind) == ("inputs", "tokens", "inputs")


def test_a_wrong_weight_comes_before_its_effects(tmp_path):
    report = compared(tmp_path, lambda m: m.blocks[2].up.weight[5, 5].add_(0.05))
    first = report.first_divergence
    assert (first.stage, first.reference) == ("parameters", "blocks.2.up.weight")
    assert statuses(report)["blocks.2.up:output"] == "inherited"


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = net(seed=1), net(seed=2)

    def forward(self, tokens):
        return self.left(tokens) + self.right(tokens)


def test_independent_faults_are_listed_separately(tmp_path):
    def plant(model):
        after(model.left.blocks[0].down, torch.neg)
        after(model.right.blocks[2].norm, torch.abs)

    divergences = compared(tmp_path, plant, model=Towers()).to_dict()["divergences"]
    assert [d["reference"] for d in divergences] == ["left.blocks.0.down", "right.blocks.2.norm"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{"depth": 0}, {"depth": 1}, {"include": "blocks.40"}])
def test_error_may_build_up_where_nothing_was_recorded(tmp_path, options, dtype):
    model = net(depth=48)
    reference = run(tmp_path / "a", model, **options)
    assert tracediff.compare(reference, run(tmp_path / "b", model.to(dtype), **options)).passed
    after(model.blocks[3], lambda y: y.flip(0))
    assert tracediff.compare(reference, run(tmp_path / "c", model, **options)).verdict == "fail"


def test_autocast_is_judged_as_half_precision(tmp_path):
    reference = run(tmp_path / "a", net())
    with torch.autocast("cpu", torch.bfloat16):
        candidate = run(tmp_path / "b", net())
    assert tracediff.compare(reference, candidate).passed


def test_a_wrong_eps_fails_even_where_the_values_hide_it(tmp_path):
    first = compared(
        tmp_path, lambda m: setattr(m.blocks[1].norm, "eps", 1e-6), torch.bfloat16
    ).first_divergence
    assert (first.reference, first.evidence) == ("blocks.1.norm", "eps is 1e-06, not 1e-05")


def test_a_given_tolerance_overrides_a_wrong_eps(tmp_path):
    report = compared(
        tmp_path, lambda m: setattr(m.blocks[1].norm, "eps", 1e-6), tol="all:atol=1e-3"
    )
    assert report.passed


def test_a_single_result_that_cancels_to_nearly_zero_is_no_fault(tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 1)), torch.randn(1, 64)
    model[1].bias.data -= 0.99 * model(x).item()
    assert compared(tmp_path, dtype=torch.bfloat16, model=model, args=[x]).passed


class Noisy(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.first, self.layer, self.last = net(), layer, nn.Linear(40, 8)

    def forward(self, tokens):
        return self.last(self.layer(self.first(tokens)))


@pytest.mark.parametrize("layer", [nn.Dropout(0.3), lambda x: x + torch.randn_like(x)])
def test_a_random_draw_is_inconclusive(tmp_path, layer):
    report = compared(tmp_path, model=Noisy(layer))
    assert (report.verdict, report.first_divergence.kind) == ("inconclusive", "random")
    assert "--no-dropout" in str(report)


def test_a_draw_that_is_no_dropout_gets_other_advice_the_second_time(tmp_path):
    model = Noisy(lambda x: x * torch.empty_like(x).bernoulli_())
    report = tracediff.compare(*(run(tmp_path / name, model, no_dropout=True) for name in "ab"))
    assert report.verdict == "inconclusive"
    assert "turn this draw off in both programs" in str(report)


def test_a_fault_before_a_random_draw_still_fails(tmp_path):
    report = compared(
        tmp_path, lambda m: after(m.first.embed, torch.neg), model=Noisy(nn.Dropout())
    )
    assert (report.verdict, report.first_divergence.reference) == ("fail", "first.embed")


def test_a_fault_after_the_same_draws_fails(tmp_path):
    model = Noisy(nn.Dropout())
    torch.manual_seed(0)
    reference = run(tmp_path / "a", model)
    after(model.last, torch.neg)
    torch.manual_seed(0)
    report = tracediff.compare(reference, run(tmp_path / "b", model))
    assert (report.verdict, report.first_divergence.reference) == ("fail", "last")
