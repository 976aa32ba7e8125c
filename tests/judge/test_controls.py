"""Small pairs, correct or faulty, each of a kind that one of the judge's numbers is there for."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import tracediff
from tests.judge.loops import batch, classifier, loss_on, train
from tests.toys import after, compared, logged, run

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
VALUES, NOISE = RANDOM.standard_normal((2, 64, 64))
GIVEN = [torch.tensor(VALUES).float()]


def dumped(folder, reference, candidate, stage="activations", **options):
    """The verdict on two sets of tensors that were logged by hand."""
    sides = {"a": reference, "b": candidate}
    traces = (logged(folder / name, stage, **tensors) for name, tensors in sides.items())
    return tracediff.compare(*traces, **options).verdict


def in_float32(**tensors):
    return {name: values.astype(np.float32) for name, values in tensors.items()}


def test_a_float64_port_may_keep_a_float32_constant(tmp_path):
    factor = 1 / np.sqrt(2)
    exact, rounded = VALUES * factor, VALUES * float(np.float32(factor))
    assert dumped(tmp_path, {"x": exact}, {"x": rounded}) == "pass"


@pytest.mark.parametrize(("count", "verdict"), [(29, "pass"), (30, "fail")])
def test_a_share_of_a_count_is_not_rounded_down(tmp_path, count, verdict):
    tokens = np.arange(100)
    tol = "all:mismatch_fraction=0.29"
    assert dumped(tmp_path, {"x": tokens}, {"x": tokens + (tokens < count)}, tol=tol) == verdict


def test_two_numbers_in_bfloat16_have_no_norm_to_check(tmp_path):
    reference = np.array([1.0, 2.0], np.float32)
    candidate = (1.05 * reference).astype(ml_dtypes.bfloat16)
    assert dumped(tmp_path, {"x": reference}, {"x": candidate}) == "pass"


@pytest.mark.parametrize(
    ("dtype", "error", "verdict"),
    [(np.float32, 1e-4, "pass"), (np.float32, 1e-3, "fail"), (ml_dtypes.bfloat16, 0.2, "pass")],
)
def test_a_logged_gradient_is_allowed_more_than_its_forward_pass(tmp_path, dtype, error, verdict):
    sides = ({"w": values.astype(dtype)} for values in (VALUES, VALUES + error * NOISE))
    assert dumped(tmp_path, *sides, "gradients") == verdict


def test_a_logged_gradient_in_eight_bits_may_not_be_half_lost(tmp_path):
    sides = ({"w": x.astype(ml_dtypes.float8_e5m2)} for x in (VALUES, VALUES / 2))
    assert dumped(tmp_path, *sides, "gradients") == "fail"


@pytest.mark.parametrize(
    ("dtype", "size", "verdict"), [(np.float32, 1e-7, "pass"), (ml_dtypes.bfloat16, 5e-3, "fail")]
)
def test_a_logged_gradient_may_be_noise_only_if_it_is_tiny(tmp_path, dtype, size, verdict):
    sides = (
        {"key.weight": VALUES.astype(dtype), "key.bias": (size * noise).astype(dtype)}
        for noise in NOISE[:2]
    )
    assert dumped(tmp_path, *sides, "gradients") == verdict


def test_huge_channels_may_spill_their_rounding_into_the_others(tmp_path):
    reference = VALUES * np.where(np.arange(64) == 0, 1e3, 1)
    assert (
        dumped(tmp_path, in_float32(x=reference), in_float32(x=reference + 1e-4 * NOISE)) == "pass"
    )


def test_small_channels_among_many_large_ones_are_not_judged_alone(tmp_path):
    reference = VALUES * np.where(np.arange(64) < 24, 1e3, 1)
    assert (
        dumped(tmp_path, in_float32(x=reference), in_float32(x=reference + 1e-3 * NOISE)) == "pass"
    )


def test_a_modules_eps_may_have_been_rounded(tmp_path):
    def round_eps(model):
        model.blocks[0].norm.eps = float(np.float32(model.blocks[0].norm.eps))

    assert compared(tmp_path, round_eps).verdict == "pass"


def test_an_optimizers_settings_may_have_been_rounded(tmp_path):
    betas = float(np.float32(0.9)), float(np.float32(0.999))
    traces = train(tmp_path / "a"), train(tmp_path / "b", betas=betas)
    assert tracediff.compare(*traces).verdict == "pass"


def test_a_schedule_may_be_worked_out_in_float32(tmp_path):
    def warming_up(number):
        def set_rate(step, _, optimizer):
            optimizer.param_groups[0]["lr"] = float(number(1) - number(1 - 1e-4 * (step + 1)))

        return train(tmp_path / number.__name__, before_update=set_rate)

    assert tracediff.compare(warming_up(float), warming_up(np.float32)).verdict == "pass"


class Lossy(nn.Module):
    """Loses far more in half precision than any estimate expects."""

    def forward(self, x):
        return ((x + 64) - 64).tanh()


def test_a_baseline_allows_a_little_more_than_it_showed(tmp_path):
    given = torch.tensor(VALUES).float()
    reference = run(tmp_path / "a", Lossy(), given)
    baseline = run(tmp_path / "b", Lossy(), given.half())
    model = Lossy()
    after(model, lambda y: y + 0.01 * torch.tensor(NOISE).half())
    candidate = run(tmp_path / "c", model, given.half())
    assert tracediff.compare(reference, candidate).verdict == "fail"
    assert tracediff.compare(reference, candidate, baseline=baseline).verdict == "pass"


@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 6e-3), (torch.float32, 3e-6)])
def test_a_baseline_leaves_room_for_other_kernels(tmp_path, dtype, error):
    given, model = torch.tensor(VALUES).float(), nn.Tanh()
    reference, baseline = (
        run(tmp_path / "a", model, given),
        run(tmp_path / "b", model, given.half()),
    )
    after(model, lambda y: (y.float() * (1 + 2 * error * torch.tensor(NOISE).float())).to(dtype))
    candidate = run(tmp_path / "c", model, given.to(dtype))
    assert tracediff.compare(reference, candidate, baseline=baseline).verdict == "pass"


def test_clamps_that_rounding_crosses_turn_a_gradient(tmp_path):
    def side(path, is_half):
        torch.manual_seed(0)
        blocks = ((nn.Linear(32, 32), nn.LayerNorm(32), nn.Hardtanh()) for _ in range(6))
        model = nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(32, 10))
        given = torch.randn(16, 32, generator=torch.Generator().manual_seed(0))
        with tracediff.record(path), torch.autocast("cpu", torch.bfloat16, enabled=is_half):
            nn.functional.cross_entropy(model(given).float(), torch.arange(16) % 10).backward()
        return path

    traces = side(tmp_path / "a", is_half=False), side(tmp_path / "b", is_half=True)
    assert tracediff.compare(*traces).verdict == "pass"


def test_a_loss_that_falls_to_nothing_keeps_its_absolute_error(tmp_path):
    options = {"steps": 150, "data": lambda _: batch(0), "lr": 0.1}
    traces = (
        train(tmp_path / "a", **options),
        train(tmp_path / "b", dtype=torch.bfloat16, **options),
    )
    assert tracediff.compare(*traces).verdict == "pass"


def test_a_state_may_be_rounded_to_bfloat16_in_every_step(tmp_path):
    options = {"steps": 3, "optimizer": torch.optim.SGD, "momentum": 0.9, "dtype": torch.bfloat16}
    traces = train(tmp_path / "a", **options), train(tmp_path / "b", foreach=True, **options)
    assert tracediff.compare(*traces).verdict == "pass"


def test_a_wrong_gain_in_a_weak_branch_is_no_other_form(tmp_path):
    def scale_gain(model):
        model.gain.mul_(1.1)

    class Gained(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.linspace(0.5, 1.5, 64))

        def forward(self, x):
            return x + 0.01 * self.gain * x.tanh()

    report = compared(tmp_path, scale_gain, torch.bfloat16, Gained(), GIVEN)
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

    assert compared(tmp_path, spoil, model=Pooled(), args=GIVEN).verdict == "fail"


@pytest.mark.parametrize(
    ("factors", "place"), [((2, 2), "loss"), ((2, 3), "2.weight"), ((1.05, 1.05), "2.weight")]
)
def test_the_loss_is_blamed_only_for_one_large_factor_on_all_gradients(tmp_path, factors, place):
    def side(path, factors):
        model = classifier()
        for layer, factor in zip((model[0], model[2]), factors, strict=True):
            layer.weight.register_hook(lambda gradient, factor=factor: factor * gradient)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with tracediff.record(path):
            for step in range(2):
                loss_on(model, *batch(step)).backward()
            optimizer.step()
        return path

    report = tracediff.compare(side(tmp_path / "a", (1, 1)), side(tmp_path / "b", factors))
    assert report.first_divergence.reference == place


def test_a_backward_pass_may_round_where_the_forward_one_was_exact(tmp_path):
    def side(path, change):
        model = classifier()
        model[0].weight.register_hook(change)
        with tracediff.record(path), torch.autocast("cpu", torch.bfloat16):
            loss_on(model, *batch(0)).backward()
        return path

    rounded = lambda g: (g * 1.01).bfloat16().float() / 1.01  # noqa: E731
    traces = side(tmp_path / "a", torch.clone), side(tmp_path / "b", rounded)
    assert tracediff.compare(*traces).verdict == "pass"
