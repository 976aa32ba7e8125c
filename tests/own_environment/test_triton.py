"""Triton's interpreter, and its compiler for a GPU that is not there."""

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

import tracediff
from tests.devices.emulation import rounded

SIZE = 32


def product(a, b, out, size: tl.constexpr, precision: tl.constexpr):
    at = tl.arange(0, size)[:, None] * size + tl.arange(0, size)[None, :]
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at), input_precision=precision))


def recorded(path, launch, *settings):
    a, b = torch.randn(2, SIZE, SIZE, generator=torch.Generator().manual_seed(0))
    with tracediff.record(path):
        launch(a, b, torch.zeros(SIZE, SIZE), *settings)
    return path


def in_torch(transposed=False):
    return tracediff.kernel(
        lambda a, b, out: out.copy_(a @ (b.T if transposed else b)), name="product"
    )


@pytest.mark.parametrize(("precision", "passes"), [(None, True), ("ieee", False)])
def test_tf32_is_allowed_for_where_the_compiled_kernel_has_it(
    tmp_path, monkeypatch, precision, passes
):
    function, settings = JITFunction(product), {"size": SIZE, "precision": precision}
    types = dict.fromkeys(("a", "b", "out"), "*fp32") | dict.fromkeys(settings, "constexpr")
    compiled = triton.compile(ASTSource(function, types, settings), GPUTarget("cuda", 90, 32))

    def in_tf32(_, a, b, out, *__, **___):
        out.copy_(rounded(a) @ rounded(b))
        return compiled

    monkeypatch.setattr(JITFunction, "run", in_tf32)
    launch = tracediff.kernel(function)[(1,)]
    traces = recorded(tmp_path / "a", in_torch()), recorded(tmp_path / "b", launch, SIZE, precision)
    assert tracediff.compare(*traces).passed == passes


# Last, since the interpreter leaves the language patched for itself.
@pytest.mark.parametrize("transposed", [False, True])
def test_a_kernel_in_the_interpreter(tmp_path, transposed):
    launch = tracediff.kernel(InterpretedFunction(product))[(1,)]
    traces = (
        recorded(tmp_path / "a", in_torch(transposed)),
        recorded(tmp_path / "b", launch, SIZE, None),
    )
    assert tracediff.compare(*traces).passed != transposed


def softmax(out, x, width, block: tl.constexpr, fill: tl.constexpr):
    at = tl.arange(0, block)
    row = tl.load(x + tl.program_id(0) * width + at, mask=at < width, other=fill)
    e = tl.exp(row - tl.max(row))
    tl.store(out + tl.program_id(0) * width + at, e / tl.sum(e), mask=at < width)


@pytest.mark.parametrize(("fill", "verdict"), [(-float("inf"), "pass"), (0.0, "fail")])
def test_a_launch_is_checked_on_other_sizes(fill, verdict):
    def reference(out, x, width, block, fill):
        out.copy_(x.softmax(-1))

    x = torch.randn(4, SIZE, generator=torch.Generator().manual_seed(0))
    example = torch.empty_like(x), x, SIZE, SIZE, fill
    options = {"fixed": "block", "sizes": {"x.shape[1]": [1, 17, SIZE], "x.shape[0]": [1, 3]}}
    launch = InterpretedFunction(softmax)[(4,)]
    assert tracediff.check_kernel(reference, launch, *example, **options).verdict == verdict
