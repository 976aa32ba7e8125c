"""`tracediff.check_kernel`, on kernels whose faults the example does not show."""

import jax
import mlx.core as mx
import numpy as np
import pytest
import torch

import tracediff
from tracediff import TracediffError, check_kernel

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).standard_normal((8, 64), np.float32)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def norm(x, w):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w


def summary(report):
    return report.to_dict()["summary"]


def failure(*arguments, **options):
    report = check_kernel(*arguments, **options)
    assert report.verdict == "fail", report
    return summary(report)


@pytest.mark.parametrize(
    "candidate",
    [lambda x: torch.softmax(x, -1), lambda x: mx.softmax(x, -1), jax.nn.softmax],
    ids=["torch", "mlx", "jax"],
)
def test_a_port_to_another_framework_passes_and_says_what_was_tried(candidate):
    few = {"x.shape[0]": [1, 3], "x.shape[1]": [1, 17, 4099]}
    report = check_kernel(softmax, candidate, X, sizes=few)
    assert report, report
    assert "x.shape[1] from 1 to 4,099" in summary(report)["sizes"]
    assert "constant rows" in summary(report)["values"]
    assert report.arguments is None


def skips_the_last_tile(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e[:, : max(x.shape[1] // 16 * 16, 1)].sum(-1, keepdims=True)


def test_a_failure_is_shrunk_and_can_be_run_again():
    report = check_kernel(softmax, skips_the_last_tile, X)
    assert summary(report)["when"].startswith("x.shape[1] is no multiple of 16")
    assert summary(report)["smallest"] == "x[1, 2]"
    assert repr(report).startswith("FAIL  skips_the_last_tile differs from softmax")
    scope = {"tracediff": tracediff, "example": [X], **globals()}
    exec(f"{summary(report)['again']}\n{summary(report)['and']}", scope)
    assert len(scope["report"].to_dict()["cases"]) == 1
    assert not np.allclose(softmax(scope["x"]), skips_the_last_tile(scope["x"]))
    assert str(check_kernel(softmax, skips_the_last_tile, X)) == str(report)


def test_the_cause_and_the_line_are_named():
    def reference(x):
        return torch.nn.functional.gelu(2 * x)

    def candidate(x):
        doubled = 2 * x
        return 1.05 * torch.nn.functional.gelu(doubled)

    report = check_kernel(reference, candidate, torch.tensor(X))
    assert report.first_divergence.kind in ("factor", "operation")
    assert "1.05 *" in summary(report)["line"]


def test_an_overflow_needs_large_values():
    found = failure(softmax, lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True), X)
    assert "NaN or infinite" in found["differs"]
    assert "large" in found["when"]


def test_a_weight_of_ones_is_shaken():
    assert failure(norm, lambda x, w: norm(x, 1), X, np.ones(64, np.float32))


def test_a_wrong_eps_needs_tiny_values():
    def candidate(x, w):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w

    assert failure(norm, candidate, 10 * X, X[0])


def test_a_kernel_that_ignores_strides():
    def candidate(x):
        return torch.as_strided(x, x.shape, (x.shape[1], 1)).relu()

    assert "transposed" in failure(lambda x: x.relu(), candidate, torch.tensor(X))["when"]


def test_a_kernel_that_keeps_state():
    seen = {}

    def candidate(x):
        held = seen.setdefault(id(x), (x, x.max(-1, keepdims=True)))
        return x - held[1]

    assert failure(lambda x: x - x.max(-1, keepdims=True), candidate, X)["when"] == "repeated"


def test_an_overwritten_input():
    found = failure(lambda x: 2 * x, lambda x: np.multiply(x, 2, out=x), X)
    assert found["differs"].startswith("it overwrites x")


def test_a_buffer_that_is_left_unwritten_in_part():
    def reference(out, x):
        out[...] = np.maximum(x, 0)

    def candidate(out, x):
        out[x > 0] = x[x > 0]

    assert check_kernel(reference, reference, X[::-1].copy(), X)
    assert failure(reference, candidate, X[::-1].copy(), X)


def test_ties_are_broken_as_the_reference_does():
    def last(x):
        return x.shape[1] - 1 - x[:, ::-1].argmax(-1)

    assert "unequal" in failure(lambda x: x.argmax(-1), last, X)["differs"]


def test_axes_that_change_together_stay_small():
    def largest(x):
        assert x.size < 1 << 24
        return x.max((0, 1))

    assert "dropped" not in summary(check_kernel(largest, largest, X.reshape(8, 8, 8)))


def test_an_integer_follows_the_size_that_it_is_but_a_tile_stays():
    def kernel(x, width, tile):
        assert (width, tile) == (x.shape[1], X.size)
        return 2 * x

    assert "dropped" not in summary(check_kernel(kernel, kernel, X, 64, X.size))


def test_indices_stay_valid():
    ids = np.array([7, 0, 3, 3, 5])
    report = check_kernel(lambda x, ids: x[ids], lambda x, ids: x.take(ids, 0), X, ids)
    assert report
    assert "dropped" not in summary(report)


def test_what_only_the_candidate_refuses_is_listed_unless_it_is_the_example():
    def candidate(x):
        assert x.shape[1] % 16 == 0, "needs whole tiles"
        return softmax(x)

    report = check_kernel(softmax, candidate, X)
    assert report
    assert "needs whole tiles" in summary(report)["refused"]
    assert "needs whole tiles" in failure(softmax, candidate, X[:, :60])["differs"]


@pytest.mark.parametrize(
    "constraint",
    [
        {"fixed": "x.shape[1]"},
        {"fixed": "x"},
        {"sizes": {"x.shape[1]": range(16, 999, 16)}},
        {"where": lambda x: x.shape[1] % 16 == 0},
    ],
)
def test_one_line_constrains_the_cases(constraint):
    assert check_kernel(softmax, skips_the_last_tile, X, **constraint)


def test_values_can_be_constrained():
    assert not check_kernel(np.abs, lambda x: x + 0, abs(X))
    assert check_kernel(np.abs, lambda x: x + 0, abs(X), values={0: abs})


def test_other_types_are_tried_on_request():
    def reference(x):
        return x.float().square().mean(-1).sqrt().to(x.dtype)

    def candidate(x):
        return x.square().sum(-1).div(x.shape[1]).sqrt()

    assert check_kernel(reference, candidate, torch.tensor(X))
    assert "float16" in failure(reference, candidate, torch.tensor(X), dtypes="float16")["smallest"]


def test_a_kernel_that_rounds_at_each_step_passes():
    def stepwise(x):
        e = (x - x.amax(-1, keepdim=True)).exp()
        return e * (1 / e.sum(-1, keepdim=True))

    report = check_kernel(lambda x: x.softmax(-1), stepwise, torch.tensor(X).bfloat16())
    assert report, report


def test_a_sum_that_is_kept_in_half_precision_fails():
    def candidate(x):
        total = torch.zeros(len(x), dtype=x.dtype)
        for column in x.T:
            total += column * column
        return total

    assert failure(lambda x: (x * x).sum(-1), candidate, torch.tensor(X).bfloat16())


def test_a_gradient_that_cannot_be_checked_is_no_pass():
    report = check_kernel(softmax, jax.nn.softmax, X, gradients=True, fixed="x")
    assert report.verdict == "inconclusive"


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((softmax, X), {}, "the candidate is a ndarray"),
        ((softmax, softmax, 3), {}, "holds no tensor"),
        ((softmax, softmax, X[:0]), {}, "x is empty"),
        ((lambda x: x.reshape(99), softmax, X), {}, "the reference raises on the example"),
        ((lambda x: np.random.default_rng().random(9), softmax, X), {}, "another output each time"),
        ((softmax, softmax, X), {"fixed": "y"}, "unknown argument 'y'"),
        ((softmax, softmax, X), {"fixed": "x.shape[2]"}, "no such axis"),
        ((softmax, softmax, X), {"dtype": "float16"}, "Did you mean 'dtypes'"),
        ((softmax, softmax, X), {"only": "1x2x3"}, "no case of this example"),
    ],
)
def test_bad_input_is_refused(arguments, options, message):
    with pytest.raises(TracediffError, match=message):
        check_kernel(*arguments, **options)
