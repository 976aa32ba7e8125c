"""`tracediff.sweep`, whose two traces are compared offline."""

import mlx.core as mx
import numpy as np
import pytest
import torch

import tracediff
from tests.kernels.test_backward import attention, example, with_own_backward, without_last_rows
from tests.kernels.test_checking import X, skips_the_last_tile, softmax

pytestmark = pytest.mark.slow


@pytest.fixture
def swept(tmp_path):
    def compared(reference, candidate, arguments, others=None, **options):
        for name, kernel, given in (("a", reference, arguments), ("b", candidate, others)):
            with tracediff.record(tmp_path / name, force=True):
                tracediff.sweep(kernel, *(given or arguments), name="kernel", **options)
        return tracediff.compare(tmp_path / "a", tmp_path / "b")

    return compared


def test_each_side_may_give_the_example_in_its_own_framework(swept):
    report = swept(softmax, lambda x: mx.softmax(x, -1), [X], [mx.array(X)])
    assert report.passed, report


def test_a_fault_that_the_example_hides(swept):
    assert swept(softmax, skips_the_last_tile, [X]).verdict == "fail"


def test_a_case_that_the_candidate_refuses_is_listed(swept):
    def candidate(x):
        if x.shape[1] % 16:
            raise ValueError("needs whole tiles")
        return softmax(x)

    report = swept(softmax, candidate, [X])
    assert report.passed, report
    assert "refuse" in str(report)


def test_a_case_that_the_reference_cannot_do_is_dropped(swept):
    def naive(x):
        return np.exp(x) / np.exp(x).sum(-1, keepdims=True)

    assert swept(naive, softmax, [X]).passed
    assert swept(softmax, naive, [X]).verdict == "fail"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_backward_pass(swept, dtype):
    arguments, few = example(dtype, 32), {"q.shape[0]": [1, 33, 65], "q.shape[1]": [16]}
    report = swept(attention, with_own_backward(), arguments, sizes=few)
    assert report.passed, report
    report = swept(attention, with_own_backward(without_last_rows), arguments, sizes=few)
    assert (report.verdict, report.first_divergence.stage) == ("fail", "gradients")


class Launched:
    """Like Triton's kernels, it takes a grid and writes into a buffer."""

    def __init__(self, row):
        self._row = row

    def __getitem__(self, grid):
        def launch(out, x):
            for n in range(grid[0]):
                out[n : n + 1] = self._row(x[n : n + 1])

        return launch


@pytest.mark.parametrize(("row", "verdict"), [(softmax, "pass"), (skips_the_last_tile, "fail")])
def test_a_grid_follows_the_sizes(swept, row, verdict):
    reference, candidate = (tracediff.kernel(Launched(x), name="k") for x in (softmax, row))
    arguments = np.zeros_like(X), X
    few = {"arg1.shape[0]": [1, 3, 17]}
    assert swept(reference[(8,)], candidate[(8,)], arguments, sizes=few).verdict == verdict


def test_it_needs_a_recording():
    with pytest.raises(tracediff.TracediffError, match="needs a recording"):
        tracediff.sweep(softmax, X)
