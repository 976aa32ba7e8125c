"""A kernel's backward pass, in `check_kernel` and in a recording."""

import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pytest
import torch

import tracediff

pytestmark = pytest.mark.slow


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def attention(q, k, v):
    return ((q.float() @ k.float().mT / 4).softmax(-1) @ v.float()).to(q.dtype)


def with_own_backward(spoil=lambda dq, dk, dv: (dq, dk, dv)):
    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(context, q, k, v):
            out = attention(q, k, v)
            context.save_for_backward(q, k, v, out)
            return out

        @staticmethod
        def backward(context, given):
            q, k, v, out, dy = (x.float() for x in (*context.saved_tensors, given))
            p = (q @ k.mT / 4).softmax(-1)
            ds = (p * (dy @ v.mT - (dy * out).sum(-1, keepdim=True)) / 4).to(given.dtype).float()
            return tuple(x.to(given.dtype) for x in spoil(ds @ k, ds.mT @ q, p.mT @ dy))

    return lambda q, k, v: Attention.apply(q, k, v)


def example(dtype, length=70):
    return [torch.tensor(normal(length, 16, seed=n)).to(dtype).requires_grad_() for n in range(3)]


def compared(folder, reference, candidate, examples):
    for name, function in (("a", reference), ("b", candidate)):
        with tracediff.record(folder / name):
            for number, arguments in enumerate(examples()):
                with tracediff.case(number=number):
                    out = tracediff.kernel(function, name="kernel")(*arguments)
                    out.backward(torch.tensor(normal(*out.shape, seed=9)).to(out.dtype))
    return tracediff.compare(folder / "a", folder / "b")


def both_types():
    return [example(dtype, n) for dtype in (torch.bfloat16, torch.float32) for n in (1, 70)]


def without_last_rows(dq, dk, dv):
    return dq, dk, dv * (torch.arange(len(dv)) < 64)[:, None]


def test_a_kernel_with_its_own_backward_passes(tmp_path):
    """With one token, the true gradients of q and k are zero."""
    report = compared(tmp_path, attention, with_own_backward(), both_types)
    assert report.passed, report


@pytest.mark.parametrize("spoil", [lambda dq, dk, dv: (dq * 0, dk * 7, -dv), without_last_rows])
def test_a_wrong_gradient_fails_in_half_precision(tmp_path, spoil):
    half = lambda: [example(torch.bfloat16)]  # noqa: E731
    report = compared(tmp_path, attention, with_own_backward(spoil), half)
    assert (report.verdict, report.first_divergence.stage) == ("fail", "gradients")


def test_a_half_precision_case_does_not_loosen_the_next(tmp_path):
    candidate = with_own_backward(lambda dq, dk, dv: (dq, dk, dv * 1.002))
    assert compared(tmp_path, attention, candidate, both_types).verdict == "fail"


def test_a_relu_that_crosses_inside_a_kernel_is_no_failure(tmp_path):
    def exact(x, w):
        return ((x.float() @ w.float() + 0.3).relu()).bfloat16()

    def examples():
        values = normal(256, 64), normal(64, 64, seed=1) / 8
        return [[torch.tensor(x).bfloat16().requires_grad_() for x in values]]

    report = compared(tmp_path, exact, lambda x, w: (x @ w + 0.3).relu(), examples)
    assert report.verdict != "fail", report


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_hunt_goes_backward_where_an_argument_asks_for_a_gradient(dtype):
    arguments, held = example(dtype, 32), {"fixed": "q.shape[1]"}
    report = tracediff.check_kernel(attention, with_own_backward(), *arguments, **held)
    assert report, report
    assert report.to_dict()["summary"]["backward"] == "q, k, v"
    wrong = with_own_backward(without_last_rows)
    found = tracediff.check_kernel(attention, wrong, *arguments, **held).to_dict()["summary"]
    assert found["smallest"].startswith("q[65, 16]")
    assert found["differs"].startswith("the gradient of v")


@pytest.mark.parametrize(
    ("whole", "stopped", "array"),
    [
        (lambda x: x * x, lambda x: x * jax.lax.stop_gradient(x), jnp.array),
        (lambda x: x * x, lambda x: x * mx.stop_gradient(x), mx.array),
    ],
    ids=["jax", "mlx"],
)
def test_a_functional_framework_is_told_what_to_differentiate(whole, stopped, array):
    x, held = array(normal(4, 8)), {"fixed": ["x.shape[0]", "x.shape[1]"]}
    assert tracediff.check_kernel(whole, stopped, x, **held)
    assert tracediff.check_kernel(whole, whole, x, gradients="x", **held)
    assert tracediff.check_kernel(whole, stopped, x, gradients="x", **held).verdict == "fail"
