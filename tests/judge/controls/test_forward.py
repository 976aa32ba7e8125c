"""Forward passes, correct or faulty, each of which one of the judge's numbers is there for."""

import numpy as np
import pytest
import torch
from torch import nn

import tracediff
from benchmarks.ports.in_process import with_noise
from benchmarks.ports.port import Port
from benchmarks.ports.replaying import replayed
from tests.judge.controls.pairs import (
    HALF,
    NOISE,
    VALUES,
    Code,
    leaking,
    looped_sum,
    of_functions,
    of_models,
    randn,
    seeded,
    verdict,
)
from tests.toys import after, compared, run

pytestmark = pytest.mark.slow


def test_a_kernel_may_keep_a_running_sum_in_half_precision(tmp_path):
    x = randn(16, 64, 400)
    for name, add, dtype in (
        ("a", lambda x: x.sum(-1), x.dtype),
        ("b", lambda x: sum(x.unbind(-1)), HALF),
    ):
        with tracediff.record(tmp_path / name):
            tracediff.kernel(add, name="sum")(x.to(dtype))
    assert verdict(tmp_path / "a", tmp_path / "b") == "pass"


def test_a_very_wide_product_may_be_a_plain_loop(tmp_path):
    def loop(port):
        port[0].forward = lambda x: looped_sum(x[:, None] * port[0].weight)

    model = nn.Sequential(seeded(nn.Linear, 2**19, 8, False))
    assert of_models(tmp_path, model, randn(2, 2**19), change=loop) == "pass"


def test_a_plain_loop_over_equal_terms_rounds_them_all_one_way(tmp_path):
    x = randn(16, 1).abs().expand(16, 2**15).contiguous()
    assert of_functions(tmp_path, lambda x: x.sum(-1), looped_sum, x) == "pass"


def test_the_rounding_of_one_huge_element_is_no_bias(tmp_path):
    x = randn(4, 64)
    x[0, 0] = 64.24
    fourth_power = lambda x: (x * x) * (x * x)  # noqa: E731
    assert of_functions(tmp_path, fourth_power, fourth_power, x, HALF) == "pass"


def test_a_norm_of_an_offset_hides_no_fault_of_twice_its_rounding(tmp_path):
    norm = lambda x: nn.functional.layer_norm(x, (32,))  # noqa: E731
    assert (
        of_functions(tmp_path, norm, lambda x: leaking(2e-4)(norm(x)), randn(16, 32) + 20) == "fail"
    )


class Branches(nn.Module):
    """Joins the outputs of some chains of layers, which all take its input."""

    def __init__(self, join, *lengths):
        super().__init__()
        self.join, self.lengths = join, lengths
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(sum(lengths)))

    def forward(self, x):
        layers, ends = iter(self.layers), []
        for length in self.lengths:
            ends.append(x)
            for _ in range(length):
                ends[-1] = next(layers)(ends[-1].relu() if ends[-1] is not x else x)
        return self.join(*ends)


def test_two_large_operands_need_not_have_cancelled(tmp_path):
    model = nn.Sequential(seeded(Branches, lambda a, b: (a + b) / 100, 1, 1))
    plant = lambda port: after(port[0], leaking(2e-4))  # noqa: E731
    assert of_models(tmp_path, model, randn(16, 32), change=plant) == "fail"


def test_a_residual_block_is_not_taken_for_attention(tmp_path):
    model = nn.Sequential(seeded(Branches, torch.add, 4, 1))
    plant = lambda port: after(port[0], leaking(2e-4))  # noqa: E731
    assert of_models(tmp_path, model, 30 * randn(16, 32), change=plant) == "fail"


def test_a_plain_projection_is_not_taken_for_a_fused_one(tmp_path):
    class Mlp(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down, self.function = nn.Linear(32, 32), nn.Linear(32, 32), torch.relu

        def forward(self, x):
            return self.down(self.function(self.up(x)))

    plant = lambda port: setattr(port, "function", nn.LeakyReLU(2e-4).forward)  # noqa: E731
    assert of_models(tmp_path, seeded(Mlp), 30 * randn(16, 32), change=plant) == "fail"


def stressed(folder, model, x, dtype=torch.float32, change=None):
    def build(dtype, change=None):
        port = seeded(model).to(dtype)
        if change:
            change(port)
        return Port(port, torch.no_grad()(lambda: port(x.to(dtype))))

    reference = build(torch.float32).record(folder / "reference")
    sides = {"a": lambda: build(torch.float32), "b": lambda: build(dtype, change)}
    modes = {"isolate": True, "stress": True}
    return verdict(
        *(replayed(reference, side, folder / name, **modes) for name, side in sides.items())
    )


def running(function):
    return lambda port: setattr(port[0], "function", function)


def test_a_formula_may_cancel_on_a_small_stress_input(tmp_path):
    by_sigmoid = running(lambda x: 2 * (2 * x).sigmoid() - 1)
    model = lambda: nn.Sequential(Code(torch.tanh))  # noqa: E731
    assert stressed(tmp_path, model, 0.5 * randn(16, 32), change=by_sigmoid) == "pass"


def normalising():
    return nn.Sequential(Code(lambda x: nn.functional.layer_norm(x, (32,))))


def test_a_variance_in_one_pass_may_cancel_on_a_shifted_stress_input(tmp_path):
    def norm(x):
        mean = x.mean(-1, keepdim=True)
        return (x - mean) / ((x * x).mean(-1, keepdim=True) - mean * mean + 1e-5).sqrt()

    assert stressed(tmp_path, normalising, randn(16, 32) / 10, change=running(norm)) == "pass"


def test_half_precision_may_lose_digits_of_a_shifted_stress_input(tmp_path):
    assert stressed(tmp_path, normalising, randn(16, 32) / 15, HALF) == "pass"


def measured(folder, model, x, dtype, change=None):
    """The verdict against a reference whose noise was measured."""
    reference = with_noise(run(folder / "a", model, x), torch.no_grad()(lambda: model(x)))
    if change:
        change(model)
    return verdict(reference, run(folder / "b", model.to(dtype), x.to(dtype)))


def test_float32_kernels_may_differ_by_many_times_the_measured_noise(tmp_path):
    def loop(port):
        port[0].forward = lambda x: looped_sum(x[:, None] * port[0].weight)

    model = nn.Sequential(seeded(nn.Linear, 4096, 32, False), Code(lambda x: (100 * x).sin()))
    assert measured(tmp_path, model, randn(16, 4096), torch.float32, loop) == "pass"


def test_an_error_just_beyond_an_estimate_is_open(tmp_path):
    def by_cosine(x):
        return (2.5 * x.float() - torch.pi / 2).cos().to(x.dtype)

    sides = lambda x: (2.5 * x).sin(), by_cosine
    assert of_functions(tmp_path, *sides, 5 * randn(64, 32), HALF) == "inconclusive"


def test_a_small_bias_is_open_where_both_sides_ran_the_same_code(tmp_path):
    def compound(x):
        for _ in range(8):
            x = x * 1.0018  # Too little to change a bfloat16.
        return x

    assert of_functions(tmp_path, compound, compound, randn(64, 32), HALF) == "inconclusive"


def test_a_norm_may_magnify_the_rounding_of_a_large_offset(tmp_path):
    assert of_models(tmp_path, normalising(), randn(16, 32) + 20, HALF) == "pass"


def test_a_fault_behind_an_error_that_has_grown_does_not_pass(tmp_path):
    matrix = 3 * randn(64, 64) / 8
    model = nn.Sequential(*(Code(lambda x: (x @ matrix.to(x.dtype)).tanh()) for _ in range(42)))
    plant = lambda port: after(port[-1], leaking(0.003))  # noqa: E731
    assert of_models(tmp_path, model, randn(16, 64).double(), change=plant) == "inconclusive"


def test_a_tiny_result_is_not_taken_for_a_sum_that_cancelled(tmp_path):
    sides = lambda x: x.abs().mean() / 1e4, lambda x: 1.05 * x.abs().mean() / 1e4
    assert of_functions(tmp_path, *sides, randn(16, 32)) == "fail"


def test_a_call_may_add_to_an_error_that_measured_noise_does_not_show(tmp_path):
    def round_more(model):
        model[0].function, model[1].function = lambda x: (x + 6) - 6, lambda x: (x + 15) - 15

    model = nn.Sequential(Code(lambda x: x), Code(lambda x: x), Code(lambda x: 1 + x * x))
    assert measured(tmp_path, model, randn(64, 32), HALF, round_more) == "pass"


def test_rounding_builds_up_in_calls_that_were_not_recorded(tmp_path):
    def rotate(x):
        return 3 / 4 * x + 21 / 32 * torch.cat([-x[:, 16:], x[:, :16]], 1)

    class Deep(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(*(Code(rotate) for _ in range(128)))
            self.last = nn.Identity()

        def forward(self, x):
            return self.last(self.layers(x))

    assert of_models(tmp_path, Deep(), randn(16, 32), HALF, exclude=["layers*"]) == "pass"


def test_a_large_stress_input_sharpens_attention(tmp_path):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)
            self.function = lambda q, k: q @ k.mT / 32**0.5

        def forward(self, x):
            q, k, v = self.qkv(x).chunk(3, -1)
            return self.out(self.function(q, k).softmax(-1) @ v)

    scale_first = running(lambda q, k: q / 32**0.5 @ k.mT)
    x = 25 * randn(256, 128, 32)
    assert stressed(tmp_path, lambda: nn.Sequential(Attention()), x, change=scale_first) == "pass"


def test_a_modules_eps_may_have_been_rounded(tmp_path):
    def round_eps(model):
        model.blocks[0].norm.eps = float(np.float32(model.blocks[0].norm.eps))

    assert compared(tmp_path, round_eps).verdict == "pass"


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


def test_one_sum_is_too_little_to_say_which_kernel_is_less_accurate():
    def by_halves(x):
        return sum(part.sum() for part in x.flatten().chunk(8))

    assert tracediff.check_kernel(torch.sum, by_halves, randn(16, 64).to(HALF)).passed


def test_the_rounding_of_a_large_offset_hides_no_wrong_scale(tmp_path):
    plant = lambda port: after(port[0], lambda y: 1.2 * y)  # noqa: E731
    assert of_models(tmp_path, normalising(), randn(64, 32) + 50, HALF, plant) != "pass"


def test_a_kernel_with_many_times_the_references_error_fails():
    def in_half(x):
        return sum(x.unbind(-1))

    x = randn(512, 64).to(HALF)
    report = tracediff.check_kernel(lambda x: x.sum(-1), in_half, x, fixed="x")
    assert report.verdict == "fail"


def test_a_kernel_may_round_where_the_reference_is_exact():
    x = randn(64, 64).to(HALF)
    assert tracediff.check_kernel(lambda x: 2 * x, lambda x: x * 3 - x, x).passed
