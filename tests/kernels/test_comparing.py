import copy
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional

import tracediff
from tests import toys

pytestmark = pytest.mark.slow

SHAPES = [(4, 64), (4, 100), (8, 64), (8, 100)]


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def swept(path, function, shapes=SHAPES, name="softmax"):
    with tracediff.record(path):
        for rows, columns in shapes:
            x = np.random.default_rng(rows).standard_normal((rows, columns), np.float32)
            with tracediff.case(rows=rows, columns=columns):
                function(x) if name is None else tracediff.kernel(function, name=name)(x)
    return path


def against(folder, function, **options):
    return tracediff.compare(swept(folder / "a", softmax), swept(folder / "b", function, **options))


def into_buffer(write):
    def kernel(out, x):
        write(out, x)

    def run(x):
        junk = np.random.default_rng().choice([np.nan, 1e30, 0], x.shape).astype(np.float32)
        tracediff.kernel(kernel, name="softmax")(junk, x)

    return run


def test_another_framework_another_name_and_another_order(tmp_path):
    def in_torch(x):
        return torch.softmax(torch.tensor(x), -1)

    report = against(tmp_path, in_torch, shapes=SHAPES[::-1], name="fused")
    assert report.passed
    assert report.to_dict()["coverage"]["paired"] == 8


def test_half_precision_passes_and_a_few_percent_does_not(tmp_path):
    def half(x, temperature=1):
        return torch.softmax(torch.tensor(x).bfloat16() * temperature, -1)

    assert against(tmp_path / "right", half).passed
    assert against(tmp_path / "wrong", lambda x: half(x, 1.05)).verdict == "fail"


def test_each_case_is_judged_alone(tmp_path):
    def wrong_tail(x):
        dtype = ml_dtypes.bfloat16 if len(x) == 4 else np.float32
        return (softmax(x) * (1.001 if x.shape == (8, 100) else 1)).astype(dtype)

    statuses = toys.statuses(against(tmp_path, wrong_tail))
    assert [name for name, status in statuses.items() if status != "pass"] == ["softmax:output#4"]
    assert statuses["softmax:output#4"] == "fail"


def test_a_missing_case_fails(tmp_path):
    report = against(tmp_path, softmax, shapes=SHAPES[1:])
    assert report.to_dict()["problems"] == ["the candidate lacks rows=4, columns=64 of softmax"]
    assert report.verdict == "fail"


def test_junk_in_a_buffer_is_no_input(tmp_path):
    run = into_buffer(lambda out, x: np.copyto(out, softmax(x)))
    assert against(tmp_path, run, name=None).passed
    assert tracediff.compare(tmp_path / "b", swept(tmp_path / "c", run, name=None)).passed


def test_a_buffer_that_is_not_always_written_fails(tmp_path):
    run = into_buffer(lambda out, x: len(x) == 8 or np.copyto(out, softmax(x)))
    assert "gives no softmax:output for rows=8" in str(against(tmp_path, run, name=None))


def test_a_wrong_result_in_a_buffer_blames_the_kernel(tmp_path):
    first = against(tmp_path, into_buffer(np.copyto), name=None).first_divergence
    assert (first.stage, first.reference) == ("logits", "softmax")


def test_a_transposed_result_fails(tmp_path):
    assert against(tmp_path, lambda x: softmax(x).T).first_divergence.kind == "shape"


def test_a_mask_argument_hides_nothing(tmp_path):
    x, mask = np.ones((2, 8), np.float32), np.arange(8) < np.array([[8], [3]])
    for name, function in {"a": lambda x, mask: x * mask, "b": lambda x, mask: x}.items():
        with tracediff.record(tmp_path / name):
            tracediff.kernel(function)(x, mask)
    assert tracediff.compare(tmp_path / "a", tmp_path / "b").verdict == "fail"


class Fused(toys.Block):
    """Its norm is a bfloat16 kernel, in a float32 model."""

    gain = 1

    def forward(self, x):
        def layer_norm(x, weight, bias):
            return functional.layer_norm(x, [toys.WIDTH], weight * self.gain, bias)

        operands = (t.bfloat16() for t in (x, self.norm.weight, self.norm.bias))
        normed = tracediff.kernel(layer_norm)(*operands).float()
        return x + self.down(self.function(self.up(normed)))


def fuse(port, faulty=None):
    for number, block in enumerate(port.blocks):
        block.__class__ = Fused
        block.gain = 1.2 if number == faulty else 1


def test_a_fused_kernel_is_compared_with_the_module_that_it_replaces(tmp_path):
    report = toys.compared(tmp_path, fuse)
    assert report.passed
    pairs = {(tensor["reference"], tensor["candidate"]) for tensor in report.to_dict()["tensors"]}
    assert ("blocks.1.norm:output", "blocks.1.layer_norm:output") in pairs


def test_a_fault_in_one_layer_blames_its_kernel(tmp_path):
    first = toys.compared(tmp_path, lambda port: fuse(port, faulty=1)).first_divergence
    assert (first.reference, first.candidate) == ("blocks.1.norm", "blocks.1.layer_norm")


def test_a_kernel_that_replaces_a_whole_block_is_named(tmp_path):
    class Whole(toys.Block):
        def forward(self, x):
            return tracediff.kernel(torch.tanh, name="whole_block")(x.bfloat16()).float()

    def plant(port):
        port.blocks[1] = copy.copy(port.blocks[1])
        port.blocks[1].__class__ = Whole

    first = toys.compared(tmp_path, plant).first_divergence
    assert (first.reference, first.candidate) == ("blocks.1", "blocks.1.whole_block")


SCRIPT = """
import sys, numpy as np, tracediff
first, second = map(float, sys.argv[1:])

@tracediff.kernel
def one(x, out):
    out[...] = np.tanh(x * first)

@tracediff.kernel
def two(x):
    x *= second

x = np.random.default_rng(0).standard_normal((8, 64), np.float32)
y = np.zeros_like(x)
one(x, y)
two(y)
assert y.any()
"""


@pytest.mark.parametrize(("second", "blamed"), [("2", ["one"]), ("3", ["one", "two"])])
def test_isolation_feeds_kernels_that_work_in_place(tmp_path, second, blamed):
    (tmp_path / "script.py").write_text(SCRIPT)
    for words in ("record -o a script.py 1 2", f"replay a --isolate -o b script.py 1.1 {second}"):
        subprocess.run(
            [sys.executable, "-m", "tracediff", *words.split()], cwd=tmp_path, check=True
        )
    report = tracediff.compare(tmp_path / "a", tmp_path / "b").to_dict()
    assert [divergence["reference"] for divergence in report["divergences"]] == blamed
    assert report["stages"]["logits"]["statuses"]["inherited"] == 0
