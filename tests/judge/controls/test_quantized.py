"""Quantised tensors and models, each of which one of the judge's numbers is there for."""

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest
import torch
from mlx import nn
from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig
from torchao.quantization import quantize_
from torchao.quantization.quantize_.common import KernelPreference

import tracediff
from tests.judge.controls.pairs import HALF, of_dumps, of_models, randn, verdict
from tests.quantized.test_judging import in_mlx
from tests.toys import run
from tracediff import Quantized

pytestmark = pytest.mark.slow

X = randn(256, 128).numpy()


@pytest.mark.parametrize(("bits", "sketch"), [(4, False), (8, True)])
def test_a_rounded_input_may_tip_the_codes_and_scales_of_many_blocks(tmp_path, bits, sketch):
    quantize = tracediff.kernel(lambda x: in_mlx(x.astype(np.float32), "affine", bits), name="q")
    for name, given in (("a", X), ("b", X.astype(ml_dtypes.bfloat16))):
        with tracediff.record(tmp_path / name):
            quantize(given)
    assert verdict(tmp_path / "a", tmp_path / "b", sketch=sketch) == "pass"


def in_int8(x, scale, divide=np.divide):
    codes = np.round(divide(x, scale)).clip(-127, 127).astype(np.int8)
    return {"q": Quantized("qint8", codes, scale)}


def test_a_reciprocal_may_tip_exact_ties_all_one_way(tmp_path):
    x, scale = X.astype(ml_dtypes.bfloat16).astype(np.float32), np.float32(4.5 / 127)
    assert (
        of_dumps(tmp_path, in_int8(x, scale), in_int8(x, scale, lambda x, s: x * (1 / s))) == "pass"
    )


def test_an_input_with_few_bits_has_many_ties_that_rounding_tips_both_ways(tmp_path):
    x, scale = np.round(X * 512) / 32, np.float32(1)
    apart = x * (1 + 1e-7 * np.sign(X[::-1], dtype=np.float64))
    assert of_dumps(tmp_path, in_int8(x, scale), in_int8(apart, scale)) == "pass"


def test_a_sketch_may_have_other_blocks_than_the_candidate(tmp_path):
    x = X * np.exp(0.3 * X[:, :1])
    sides = (in_int8(x, np.abs(x).max(axis, keepdims=True) / 127) for axis in (1, None))
    assert of_dumps(tmp_path, *sides, sketch=True) == "pass"


def test_a_layer_may_round_its_input_to_float8(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64, bias=False), torch.nn.Tanh())
    model[0].weight.data = torch.eye(64)
    config = MXDynamicActivationMXWeightConfig(kernel_preference=KernelPreference.EMULATED)
    quantize = lambda port: quantize_(port, config)  # noqa: E731
    assert of_models(tmp_path, model, randn(32, 64), HALF, quantize) == "pass"


class Damping(nn.Module):
    def __call__(self, x):
        return 1 + x / 2


class Layer(nn.Module):
    """A quantised projection, a function of that, and perhaps a module that takes the result."""

    def __init__(self, bits, function, last=mx.array):
        super().__init__()
        mx.random.seed(0)
        self.first, self.function, self.last = nn.Linear(64, 64), function, last
        if bits:
            nn.quantize(self, 32, bits)

    def __call__(self, x):
        return 2 * self.last(self.function(self.first(x)))


def of_layers(folder, reference, candidate, change=1):
    x = X[:16, :64]
    first = run(folder / "a", nn.Sequential(reference), mx.array(x))
    return verdict(first, run(folder / "b", nn.Sequential(candidate), mx.array(x * change)))


def test_two_bits_hide_no_output_of_the_wrong_sign(tmp_path):
    assert of_layers(tmp_path, Layer(0, lambda y: y), Layer(2, lambda y: -y / 5)) == "fail"


def test_equal_quantised_weights_leave_rounding_its_usual_gain(tmp_path):
    sides = (Layer(4, lambda y: mx.sin(16 * y)) for _ in range(2))
    assert of_layers(tmp_path, *sides, 1 + 2e-6 * X[16:32, :64]) == "pass"


def test_a_consumer_that_only_damps_a_fault_does_not_vouch_in_four_bits(tmp_path):
    wrong = Layer(4, lambda y: mx.tanh(y) + 0.8 * mx.roll(y, 1, -1), Damping())
    assert of_layers(tmp_path, Layer(0, mx.tanh, Damping()), wrong) == "fail"
