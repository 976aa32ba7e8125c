"""What `compare` leaves open in half precision, and how the experiments of `check` settle it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import mlx.core as mx
import pytest
import torch
from mlx import nn as mlx_nn
from torch import nn

import tracediff
from benchmarks.ports.in_process import checked, with_noise
from tracediff.report.report import Report
from tracediff.report.result import Result

HALF = torch.bfloat16


def recorded(path, program):
    with tracediff.record(path):
        program()
    return path


def compared(folder, program, **candidate):
    reference = recorded(folder / "a", program)
    return tracediff.compare(reference, recorded(folder / "b", partial(program, **candidate)))


def check(folder, program, reference=None, **candidate):
    sides = partial(program, **(reference or {})), partial(program, **candidate)
    return Report(Result([checked(*sides, folder / "check")]))


def steps_of(report):
    return [(step["name"], step["verdict"]) for step in report.to_dict()["experiments"]]


class Picker(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.rank, self.out, self.gain = nn.Linear(24, 1), nn.Linear(24, 24), gain

    def forward(self, x):
        order = self.rank(x)[..., 0].argsort(descending=True)[:, :40]
        return self.out(self.gain * x.take_along_dim(order[..., None], 1))


def picking(dtype=torch.float32, gain=1.0):
    torch.manual_seed(0)
    Picker(gain).to(dtype)(torch.randn(2, 300, 24).to(dtype))


class Ripple(nn.Module):
    """Its sine magnifies the error of its input, and no size or shape shows that."""

    def __init__(self, rate):
        super().__init__()
        self.rate = rate

    def forward(self, x):
        return (self.rate * x).sin()


def rippling(dtype=torch.float32, rate=32.0):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(24, 24), Ripple(rate), nn.Linear(24, 8))
    model.to(dtype)(torch.randn(32, 24).to(dtype))


class TestATippedChoice:
    def test_it_is_open_and_a_replay_settles_it(self, tmp_path):
        report = compared(tmp_path, picking, dtype=HALF)
        assert report.verdict == "inconclusive"
        assert "may have tipped a choice" in str(report)
        report = check(tmp_path, picking, dtype=HALF)
        assert report.passed
        assert steps_of(report) == [("first runs", "inconclusive"), ("replay", "pass")]

    def test_a_fault_beside_it_is_found(self, tmp_path):
        report = check(tmp_path, picking, dtype=HALF, gain=1.01)
        assert (report.verdict, report.first_divergence.kind) == ("fail", "factor")
        assert "the candidate in bfloat16" in str(report)

    def test_in_float32_nothing_is_in_doubt(self, tmp_path):
        assert compared(tmp_path, picking, gain=-1.0).verdict == "fail"


class TestMagnifiedRounding:
    def test_the_same_code_is_open_until_its_noise_is_measured(self, tmp_path):
        report = compared(tmp_path, rippling, dtype=HALF)
        assert report.verdict == "inconclusive"
        assert "tracediff record --noise" in str(report)
        assert tracediff.compare(with_noise(tmp_path / "a", rippling), tmp_path / "b").passed

    def test_other_code_fails(self, tmp_path):
        assert compared(tmp_path, rippling, dtype=HALF, rate=32.5).verdict == "fail"

    def test_check_measures_it(self, tmp_path):
        steps = steps_of(check(tmp_path, rippling, dtype=HALF))
        assert steps == [("first runs", "inconclusive"), ("replay", "pass"), ("noise", "pass")]

    def test_check_measures_nothing_where_nothing_is_open(self, tmp_path):
        report = check(tmp_path, rippling, {"rate": 1.0}, dtype=HALF, rate=1.0)
        assert steps_of(report) == [("first runs", "pass"), ("replay", "pass")]
        assert "bfloat16" in str(report)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.5, "fail")])
def test_a_float32_gradient_that_mostly_cancels_is_measured(tmp_path, factor, verdict):
    def backward(order=slice(None), factor=1):
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(64, 64, bias=False)), torch.randn(2048, 64)
        model[0].weight.register_hook(lambda gradient: factor * gradient)
        outputs = model(torch.cat([x, (1e-5 - 1) * x]))
        outputs.register_hook(lambda gradient: gradient * (1 + 1e-7 * torch.randn(4096, 64)[order]))
        (outputs * torch.randn(2048, 64).repeat(2, 1)).sum().backward()

    other = torch.arange(4096).flip(0)
    assert compared(tmp_path, backward, order=other).verdict == "fail"
    assert check(tmp_path, backward, order=other, factor=factor).verdict == verdict


class Mean(nn.Module):
    def __init__(self, is_looped):
        super().__init__()
        self.is_looped = is_looped

    def forward(self, x):
        return sum(x.unbind(1)) / x.shape[1] if self.is_looped else x.mean(1)


def pooling(dtype=torch.float32, is_looped=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Sigmoid(), Mean(is_looped))
    model.to(dtype)(torch.randn(4, 400, 8).to(dtype))


def test_a_sum_in_half_precision_has_too_little_precision(tmp_path):
    report = check(tmp_path, pooling, dtype=HALF, is_looped=True)
    first = report.first_divergence
    assert (report.verdict, first.reference, first.kind) == ("fail", "2", "precision")
    assert "x the error of the reference's own code in bfloat16" in first.evidence


def training(dtype=torch.float32, temperature=2.0, reduction="mean", targets=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8)).to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for batch, target in zip(torch.randn(5, 8, 16), torch.randn(5, 8, 8), strict=True):
        optimizer.zero_grad()
        scores = model(batch.to(dtype)) / temperature
        target = target.to(dtype) if targets is None else targets
        nn.functional.mse_loss(scores, target, reduction=reduction).backward()
        optimizer.step()


class TestAReplayOfATraining:
    @pytest.mark.parametrize("reference", [torch.float32, HALF])
    def test_a_correct_one_agrees_in_float32_in_every_stage(self, tmp_path, reference):
        report = check(tmp_path, training, {"dtype": reference}, dtype=HALF)
        assert steps_of(report) == [("first runs", "pass"), ("replay", "pass")]
        source = "reference-float32" if reference is HALF else "reference"
        replayed = tracediff.compare(tmp_path / "check" / source, tmp_path / "check/replay")
        assert replayed.to_dict()["sensitivity"]["stages"]["gradients"] < 2e-3

    def test_it_covers_the_code_of_the_loss(self, tmp_path):
        report = check(tmp_path, training, dtype=HALF, temperature=2.02)
        assert steps_of(report) == [("first runs", "pass"), ("replay", "fail")]

    def test_targets_that_were_rounded_before_the_run_are_not_held_to_float32(self, tmp_path):
        targets = torch.randn(8, 8, generator=torch.Generator().manual_seed(1))
        report = check(
            tmp_path, training, {"targets": targets}, dtype=HALF, targets=targets.to(HALF)
        )
        assert steps_of(report) == [("first runs", "pass"), ("replay", "pass")]
        assert "but only to" in report.to_dict()["experiments"][1]["summary"]


def test_a_replay_covers_results(tmp_path):
    def program(dtype=torch.float32, divisor=12):
        torch.manual_seed(0)
        states = nn.Linear(16, 16).to(dtype)(torch.randn(4, 12, 16).to(dtype))
        return states.sum(1) / divisor

    assert check(tmp_path / "right", program, dtype=HALF).passed
    report = check(tmp_path / "wrong", program, dtype=HALF, divisor=12.05)
    assert (report.verdict, report.first_divergence.stage) == ("fail", "results")


def test_a_model_whose_top_module_is_never_called(tmp_path):
    def program(dtype=mx.float32):
        mx.random.seed(0)
        model = mlx_nn.Module()
        model.image, model.text = mlx_nn.Linear(8, 16), mlx_nn.Linear(16, 16)
        model.set_dtype(dtype)
        mx.eval(model.text(3 * model.image(mx.random.normal((4, 8)).astype(dtype))))

    assert steps_of(check(tmp_path, program, dtype=mx.bfloat16))[1] == ("replay", "pass")


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(16, 16)
        self.down, self.up = nn.Linear(16, 2, bias=False), nn.Linear(2, 16, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def adapted(dtype=torch.float32, weight=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), Adapted(), nn.Linear(16, 16))
    merged = model[1].base.weight.data + model[1].up.weight.data @ model[1].down.weight.data
    if weight is not None:
        model[1] = model[1].base
        model[1].weight.data.copy_(weight)
    model.to(dtype)(torch.randn(8, 16).to(dtype))
    return merged


def test_a_weight_that_could_not_be_fed_keeps_its_rounding(tmp_path):
    report = check(tmp_path, adapted, dtype=HALF, weight=adapted().to(HALF))
    assert steps_of(report) == [("first runs", "pass"), ("replay", "pass")]


def test_an_experiment_that_cannot_run_is_said_beside_the_verdict(tmp_path):
    def program(dtype=torch.float32):
        tracediff.log("x", torch.linspace(0.1, 1, 50).to(dtype))
        nn.Identity()(torch.ones(4, 4).to(dtype))
        if torch.ones(1).to(dtype).dtype is not dtype:
            raise OSError("not in float32")

    report = check(tmp_path, program, dtype=HALF)
    assert steps_of(report) == [("first runs", "pass"), ("replay", None)]
    assert "NOT RUN" in str(report)


class Sampler(nn.Module):
    def __init__(self, draws):
        super().__init__()
        self.mean, self.out, self.draws = nn.Linear(8, 8), nn.Linear(8, 8), draws

    def forward(self, x):
        mean = self.mean(x)
        return self.out(mean + torch.randn_like(mean) if self.draws else mean)


def sampling(dtype=torch.float32, draws=True):
    torch.manual_seed(0)
    Sampler(draws).to(dtype).eval()(torch.randn(16, 8).to(dtype))


def test_a_draw_in_eval_mode_is_a_draw_too(tmp_path):
    assert compared(tmp_path, sampling, draws=False).first_divergence.kind == "random"
    assert check(tmp_path, sampling, dtype=HALF).passed


def test_an_activation_inside_one_sides_layer_is_another_boundary(tmp_path):
    class Dense(nn.Linear):
        def forward(self, x):
            return super().forward(x).relu()

    class Model(nn.Module):
        def __init__(self, is_inside, function):
            super().__init__()
            self.first, self.last = (Dense if is_inside else nn.Linear)(8, 8), nn.Linear(8, 8)
            self.function = (lambda x: x) if is_inside else function

        def forward(self, x):
            return self.last(self.function(self.first(x)).cumsum(0))

    def program(is_inside=False, dtype=torch.float32, function=torch.relu):
        torch.manual_seed(0)
        Model(is_inside, function).to(dtype)(torch.randn(16, 8).to(dtype))

    assert compared(tmp_path / "same", program, is_inside=True, dtype=HALF).passed
    other = partial(program, function=torch.tanh)
    assert compared(tmp_path / "other", other, is_inside=True, dtype=HALF).verdict == "fail"


def test_a_model_that_is_evaluated_traced_and_then_trained_is_replayed(tmp_path):
    def program(dtype=torch.float32):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16)).eval().to(dtype)
        x = torch.randn(4, 8).to(dtype)
        with torch.inference_mode():
            model(x)
        torch.jit.trace(model, x, check_trace=False)
        model(x).float().square().sum().backward()

    assert steps_of(check(tmp_path, program, dtype=HALF))[1] == ("replay", "pass")


def test_threads_that_share_a_model_are_not_fed_by_chance(tmp_path):
    class Meeting(nn.Linear):
        def forward(self, x, barrier):
            with suppress(threading.BrokenBarrierError):
                barrier.wait(timeout=2)
            return super().forward(x)

    def program(dtype=torch.float32):
        torch.manual_seed(0)
        model, x = Meeting(8, 8).to(dtype), torch.randn(4, 8).to(dtype)
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(partial(model, barrier=threading.Barrier(2)), [x, x]))

    report = check(tmp_path, program, dtype=HALF)
    assert steps_of(report) == [("first runs", "pass"), ("replay", None)]
    assert "several threads run Meeting at once" in str(report)


def test_half_precision_that_the_reference_has_too_is_meant(tmp_path):
    def program(dtype=torch.float32):
        torch.manual_seed(0)
        model, stored = nn.Linear(8, 8), torch.randn(16, 8).to(HALF)
        assert stored.dtype is HALF
        scores = model.to(dtype)(stored.to(dtype)).float()
        (scores.to(HALF).float() - stored.float()).square().mean().backward()

    assert steps_of(check(tmp_path, program, dtype=HALF))[1] == ("replay", "pass")


class Attention(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.qkv, self.out, self.scale = nn.Linear(32, 96), nn.Linear(32, 32), scale

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, scale=self.scale)
        return self.out(mixed.transpose(1, 2).flatten(2))


def attending(dtype=torch.float32, factor=1.0):
    torch.manual_seed(0)
    Attention(factor / 8**0.5).to(dtype)(torch.randn(2, 16, 32).to(dtype))


@pytest.mark.parametrize(("factor", "verdict"), [(1.007, "pass"), (1.02, "fail"), (0.98, "fail")])
def test_scores_may_be_off_by_two_rounded_constants_but_no_more(tmp_path, factor, verdict):
    assert compared(tmp_path, attending, dtype=HALF, factor=factor).verdict == verdict


def summing(is_mixed=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16))
    with torch.autocast("cpu", enabled=is_mixed):
        result = model(torch.randn(4000, 16))
    (result.float() - 1).square().mean().backward()


def test_a_gradient_that_the_frameworks_own_kernel_sums_in_half_precision(tmp_path):
    assert compared(tmp_path, summing, is_mixed=True).verdict != "fail"
    assert check(tmp_path, summing, is_mixed=True).passed


def test_a_doubt_about_one_gradient_hides_no_fault_in_another(tmp_path):
    def program(dtype=torch.float32, gain=1.0):
        torch.manual_seed(0)
        model = nn.Linear(16, 16).to(dtype)
        for weight in model.parameters():
            weight.register_hook(lambda gradient: gain * gradient)
        model(torch.randn(400, 16).to(dtype)).float().square().mean().backward()

    assert compared(tmp_path, program, dtype=HALF, gain=2.0).verdict == "fail"


def test_a_replay_does_not_vouch_for_an_input_that_it_replaced(tmp_path):
    def program(dtype=torch.float32, choose=torch.argmax):
        torch.manual_seed(0)
        scorer, table = nn.Linear(8, 12).to(dtype), nn.Embedding(12, 8).to(dtype)
        table(choose(scorer(torch.randn(16, 8).to(dtype)), -1))

    report = check(tmp_path, program, dtype=HALF, choose=torch.argmin)
    assert not report.passed
    assert report.first_divergence.kind != "precision"


def test_no_estimated_gain_covers_a_plain_factor(tmp_path):
    def program(gain=1.0):
        torch.manual_seed(0)
        layer = nn.Linear(32, 32)
        layer.register_forward_hook(lambda _, __, result: gain * result)
        layer(torch.randn(32) + 1e-5 * torch.randn(16, 32))

    assert compared(tmp_path, program, gain=1.01).verdict == "fail"
