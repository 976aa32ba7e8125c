"""Differences that are no fault, beside faults that look like them."""

import pytest
import torch
from torch import nn

import tracediff
from tests.toys import after, compared, net, run, statuses, tokens

X = torch.randn(4, 64, 32, generator=torch.Generator().manual_seed(0))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(32, 8)
        self.experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(8))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        result = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            *rows, rank = torch.where(chosen == number)
            result[*rows] += weights[*rows, rank, None] * expert(x[*rows])
        return result


class Quantise(nn.Module):
    def __init__(self, rounding=torch.round):
        super().__init__()
        self.rounding = rounding

    def forward(self, x):
        return self.rounding(4 * x) / 4


class Argmax(nn.Module):
    def forward(self, x):
        return x.argmax(-1)


def model(middle, *rest):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32), middle(), *rest)


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (Experts, "a near tie in 1.router"),
        (Quantise, "edge of a quantised step"),
        (Argmax, "a near tie in"),
    ],
)
def test_a_choice_that_rounding_tips_is_excused(tmp_path, middle, reason):
    report = compared(tmp_path, dtype=torch.bfloat16, model=model(middle), args=[X])
    if middle is Quantise:  # In float32, where so few steps stand far above rounding.
        nudged = lambda m: after(m[0], lambda y: y * (1 + 1e-5))  # noqa: E731
        report = compared(
            tmp_path / "nudged",
            nudged,
            model=model(middle),
            args=[X.repeat(4, 4, 1) * torch.rand(16, 256, 1)],
        )
    assert report.passed
    assert reason in str(report)


@pytest.mark.parametrize(
    ("middle", "plant"),
    [
        (Experts, lambda m: after(m[1].experts[5], torch.neg)),
        (Experts, lambda m: after(m[1], lambda y: y.index_fill(1, torch.tensor([9, 30]), 1.0))),
        (Quantise, lambda m: setattr(m[1], "rounding", torch.floor)),
        (Argmax, lambda m: after(m[1], lambda y: y.index_fill(1, torch.tensor([9]), 0))),
    ],
    ids=["one expert", "a few tokens", "rounding down", "a few picks"],
)
def test_a_fault_in_the_same_place_is_not(tmp_path, middle, plant):
    report = compared(tmp_path, plant, torch.bfloat16, model=model(middle), args=[X])
    assert report.first_divergence.reference.startswith("1")


@pytest.mark.parametrize(("factor", "passes"), [(1, True), (1 + 1.5e-4, False)])
def test_tipped_steps_excuse_no_error_in_the_other_values(tmp_path, factor, passes):
    def plant(port):
        after(port[0], lambda y: y + 1e-5 * y.roll(1, -1))
        after(port[1], lambda y: factor * y)

    x = X.repeat(4, 4, 1) * torch.rand(16, 256, 1, generator=torch.Generator().manual_seed(0))
    report = compared(tmp_path, plant, model=model(Quantise), args=[x])
    assert report.passed is passes
    assert ("edge of a quantised step" in str(report)) is passes


@pytest.mark.parametrize(("factor", "passes"), [(1, True), (3, False)])
def test_values_near_a_relu_s_zero_excuse_no_wrong_scale(tmp_path, factor, passes):
    faint = model(nn.ReLU)
    x = X[0, :1] + X[1] / 100
    faint[0].bias.data -= faint[0](x).detach().mean(0) + (torch.arange(32) >= 8)
    plant = lambda m: after(m, lambda y: factor * y)  # noqa: E731
    assert compared(tmp_path, plant, torch.bfloat16, faint, [x]).passed is passes


def test_a_rule_for_ties_is_a_fault_when_the_inputs_are_equal(tmp_path):
    away_from_zero = lambda m: setattr(m[0], "rounding", lambda x: torch.floor(x + 0.5))  # noqa: E731
    ties = (torch.arange(256.0) / 8)[None]
    assert not compared(
        tmp_path, away_from_zero, model=nn.Sequential(Quantise()), args=[ties]
    ).passed


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_norm_of_a_large_offset_may_lose_precision(tmp_path, dtype):
    offset = model(lambda: nn.LayerNorm(32))
    offset[0].bias.data += 1000 if dtype is torch.float32 else 10
    reference = run(tmp_path / "a", offset.double(), X.double())
    assert tracediff.compare(reference, run(tmp_path / "b", offset.to(dtype), X.to(dtype))).passed


class TestBaseline:
    @pytest.fixture
    def traces(self, tmp_path):
        return run(tmp_path / "reference", net()), run(tmp_path / "baseline", net().bfloat16())

    def test_it_catches_a_fault_that_passes_without_it(self, tmp_path, traces):
        faulty = net().bfloat16()
        after(faulty.blocks[2], lambda y: y + 0.026 * y.roll(1, -1))
        candidate = run(tmp_path / "candidate", faulty)
        assert statuses(tracediff.compare(traces[0], candidate))["blocks.2:output"] == "pass"
        report = tracediff.compare(traces[0], candidate, baseline=traces[1])
        assert report.first_divergence.reference == "blocks.2"

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
    def test_a_correct_port_passes_at_any_precision(self, tmp_path, traces, dtype):
        candidate = run(tmp_path / "candidate", net().to(dtype))
        assert tracediff.compare(traces[0], candidate, baseline=traces[1]).passed

    def test_one_of_another_run_is_refused(self, tmp_path, traces):
        other = run(tmp_path / "other", net().bfloat16(), tokens(seed=1))
        with pytest.raises(tracediff.TracediffError, match="has another 'tokens'"):
            tracediff.compare(*traces, baseline=other)
        with pytest.raises(tracediff.TracediffError, match="it equals the reference"):
            tracediff.compare(*traces, baseline=traces[0])


def test_numbered_layers_are_not_taken_for_experts(tmp_path):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(100, 3)]

    def flatten_channels_last(model):
        model[3].register_forward_pre_hook(lambda _, args: args[0].permute(0, 2, 3, 1))

    arguments = {"model": nn.Sequential(*layers), "args": [torch.randn(2, 3, 12, 12)]}
    assert compared(tmp_path, flatten_channels_last, torch.bfloat16, **arguments).verdict == "fail"


@pytest.mark.parametrize(("error", "passes"), [(0, True), (0.05, False)])
def test_a_batch_norm_folded_into_its_convolution(tmp_path, error, passes):
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1))
    images = torch.randn(4, 3, 8, 8)
    reference(3 * images)
    folded = nn.utils.fuse_conv_bn_eval(*reference.eval()[:2])
    folded.bias.data += error
    candidate = nn.Sequential(folded, *reference[2:])
    traces = run(tmp_path / "a", reference, images), run(tmp_path / "b", candidate, images)
    assert tracediff.compare(*traces).passed is passes


class Mean(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = lambda x: x.sum(-1)

    def forward(self, x):
        return self.total(x) / x.shape[-1]


@pytest.mark.parametrize(("length", "passes"), [(200_000, True), (200, False)])
def test_a_long_sum_may_lose_more_than_a_short_one(tmp_path, length, passes):
    def plant(model):
        model[1].total = lambda x: x.sum(-1) * (1 + 2e-4)

    values = torch.rand(16, length, generator=torch.Generator().manual_seed(0))
    assert (
        compared(tmp_path, plant, model=nn.Sequential(nn.Tanh(), Mean()), args=[values]).passed
        is passes
    )
