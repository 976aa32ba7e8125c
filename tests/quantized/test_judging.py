import ml_dtypes
import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import tracediff
from benchmarks.ports.quantizers import InNumpy
from tests import toys
from tests.report.schema import validate
from tracediff import Quantized

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).standard_normal((128, 64)).astype(ml_dtypes.bfloat16).astype("f4")


def in_mlx(x, mode="mxfp4", bits=None, **options):
    codes, scales, *biases = mx.quantize(mx.array(x), mode=mode, bits=bits)
    name = f"affine{bits}" if bits else mode
    return Quantized(name, codes, scales, biases=next(iter(biases), None), **options)


def ties_away(x):
    blocks = np.abs(x).reshape(-1, 32)
    is_largest = (blocks == blocks.max(1, keepdims=True)).reshape(x.shape)
    return InNumpy("mxfp4").quantize(np.where(is_largest, x, x * np.float32(1 + 2**-20)))


def as_kernels(folder, ours, theirs, x=X, other=None, **options):
    for name, function, given in (("a", ours, x), ("b", theirs, x if other is None else other)):
        with tracediff.record(folder / name, force=True):
            tracediff.kernel(function, name="q")(given)
    return tracediff.compare(folder / "a", folder / "b", **options)


def as_logged(folder, ours, theirs, **options):
    traces = toys.logged(folder / "a", q=ours), toys.logged(folder / "b", q=theirs)
    return tracediff.compare(*traces, **options)


def test_bytes_that_change_no_value_are_excused_unless_exact(tmp_path):
    x = np.where(np.arange(64) < 16, np.float32(-0.0), np.sign(X))
    sides = (lambda x: NVFP4Tensor.to_nvfp4(torch.tensor(x))), lambda x: in_mlx(x, "nvfp4")
    report = as_kernels(tmp_path, *sides, x)
    assert report.passed
    assert toys.statuses(report) == {
        "q:input": "pass",
        "q:output:global_scale": "pass",
        "q:output:scales": "excused",
        "q:output:codes": "excused",
        "q:output": "pass",
    }
    statuses = toys.statuses(as_kernels(tmp_path, *sides, x, tol="logits:exact"))
    assert (statuses["q:output:scales"], statuses["q:output"]) == ("fail", "pass")


def test_codes_are_counted_in_elements(tmp_path):
    ours = InNumpy("mxfp4").quantize(X)
    codes = ours.codes.copy()
    codes[0, :4] ^= 0x44  # Eight codes, in four bytes.
    theirs = Quantized("mxfp4", codes, ours.scales, swizzled=True)
    sides = (lambda x: ours), lambda x: theirs
    assert as_kernels(tmp_path, *sides).verdict == "fail"
    assert as_kernels(tmp_path, *sides, tol=f"logits:mismatch_fraction={8 / X.size}").passed
    assert (
        as_kernels(tmp_path, *sides, tol=f"logits:mismatch_fraction={7 / X.size}").verdict == "fail"
    )
    assert as_kernels(tmp_path, *sides, tol="logits:atol=100").passed
    assert as_kernels(tmp_path, *sides, tol="logits:atol=0.01").verdict == "fail"


def test_torchaos_default_scale_rule_is_not_mlxs(tmp_path):
    report = as_kernels(
        tmp_path, in_mlx, lambda x: MXTensor.to_mx(torch.tensor(x), torch.float4_e2m1fn_x2)
    )
    assert report.first_divergence.kind == "scale_rounding"
    assert report.first_divergence.evidence.endswith("scales are one step lower")
    assert toys.statuses(report)["q:output:codes"] == "inherited"


def test_another_global_scale(tmp_path):
    sides = (in_mlx(X, "nvfp4", amax=4.0, amax_divisor=divisor) for divisor in (2688, 1536))
    assert as_logged(tmp_path, *sides).first_divergence.evidence.endswith("1.75 times as large")


def test_a_rule_for_ties_shows_without_the_input(tmp_path):
    right = InNumpy("mxfp4").quantize(X)
    theirs = ties_away(X)
    assert as_logged(tmp_path, right, theirs).first_divergence.kind == "ties"


@pytest.mark.parametrize(
    ("mode", "bits"),
    [("mxfp4", None), ("nvfp4", None), ("mxfp8", None), ("affine", 4), ("affine", 8)],
)
def test_rounding_in_the_input_may_tip_codes_and_scales(tmp_path, mode, bits):
    def quantize(x):
        return in_mlx(x.astype(np.float32), mode, bits)

    x = np.random.default_rng(1).standard_normal((128, 64), np.float32)
    report = as_kernels(tmp_path, quantize, quantize, x, x.astype(ml_dtypes.bfloat16))
    assert report.passed
    assert toys.statuses(report)["q:output:codes"] == "excused"


def test_one_code_that_is_not_near_a_threshold_fails(tmp_path):
    def wrong(x):
        codes = np.round(x * 20).astype(np.int8)
        codes.flat[np.abs(x * 20 - codes).argmin()] += 1
        return Quantized("qint8", codes, np.float32(0.05))

    def right(x):
        return Quantized("qint8", np.round(x * 20).astype(np.int8), np.float32(0.05))

    assert toys.statuses(as_kernels(tmp_path, right, wrong))["q:output:codes"] == "fail"


@pytest.mark.parametrize(
    ("quantized", "kind"),
    [
        (lambda: in_mlx(X), None),
        (lambda: in_mlx(X, "affine", 2), None),
        (lambda: in_mlx(X, high_nibble_first=True), "nibble_order"),
        (lambda: in_mlx(X, swizzled=True, mode="nvfp4"), "swizzle"),
        (lambda: in_mlx(X, global_scale=2), "factor"),
    ],
)
def test_against_floats_the_format_decides(tmp_path, quantized, kind):
    report = as_logged(tmp_path, X, quantized())
    assert report.passed == (kind is None)
    assert kind is None or report.first_divergence.kind == kind


def test_int8_that_is_truncated_fails_against_floats(tmp_path):
    scales = np.abs(X).max(1, keepdims=True) / 127
    for name, passes in (("round", True), ("trunc", False)):
        codes = getattr(np, name)(X / scales).astype(np.int8)
        assert as_logged(tmp_path / name, X, Quantized("qint8", codes, scales)).passed == passes


def test_a_torchao_model_against_its_float_self(tmp_path):
    def quantize(port):
        quantize_(port, Int8WeightOnlyConfig())

    def with_fault(port):
        quantize(port)
        port.blocks[1].function = torch.relu

    report = toys.compared(tmp_path / "right", quantize)
    assert report.passed
    assert report.to_dict()["coverage"]["reference_only"] == 0
    assert toys.compared(tmp_path / "wrong", with_fault).first_divergence.reference == "blocks.1"


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        mx.random.seed(0)
        self.embed = nn.Embedding(96, 64)
        self.layers = [nn.Linear(64, 64) for _ in range(3)]

    def __call__(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = x + nn.gelu(layer(x))
        return self.embed.as_linear(x)


def mlx_trace(path, plant=None, **quantization):
    model = Tied()
    if quantization:
        nn.quantize(model, **quantization)
    if plant:
        plant(model)
    with tracediff.record(path):
        model(mx.arange(24)[None])
    return path


@pytest.mark.parametrize("quantization", [{"bits": 8}, {"bits": 4}, {"bits": 3}, {"mode": "nvfp4"}])
def test_an_mlx_model_against_its_float_self(tmp_path, quantization):
    def scramble(model):
        model.layers[1].scales = mx.roll(model.layers[1].scales, 1, 0)
        model.layers[1].weight = mx.roll(model.layers[1].weight, 1, 1)

    reference = mlx_trace(tmp_path / "a")
    assert tracediff.compare(reference, mlx_trace(tmp_path / "b", **quantization)).passed
    report = tracediff.compare(reference, mlx_trace(tmp_path / "c", scramble, **quantization))
    assert report.first_divergence.reference == "layers.1.weight"


def test_the_report_shows_the_first_block_that_differs(tmp_path):
    report = as_kernels(tmp_path, InNumpy("mxfp4").quantize, ties_away)
    block = validate(report.to_dict())["first_divergence"]["block"]
    row, column = block["start"]
    assert block["input"] == X[row, column : column + 16].tolist()
    decoded = tracediff.open(tmp_path / "b").entries[-1].read()[row, column : column + 16]
    assert [code * block["scales"][1] for code in block["codes"][1]] == decoded.tolist()
    assert block["codes"][0] != block["codes"][1]
    assert f"block [{row}, :]" in str(report)
    assert f"tracediff show {tmp_path / 'b'} q:output\n" in str(report)


def test_a_quantised_model_gets_kl_and_top1_and_a_warning_when_noise_is_wide(tmp_path):
    reference, reports = mlx_trace(tmp_path / "float"), {}
    for bits in (8, 3):
        candidate = mlx_trace(tmp_path / str(bits), bits=bits)
        reports[bits] = tracediff.compare(reference, candidate)
        a, b = (
            torch.tensor(tracediff.open(t).entries[-1].read()[0]) for t in (reference, candidate)
        )
        (found,) = validate(reports[bits].to_dict())["predictions"]
        kl = torch.kl_div(b.double().log_softmax(-1), a.double().softmax(-1)).sum() / 24
        assert found["kl"] == pytest.approx(kl.item())
        assert found["top1"] == (a.argmax(-1) == b.argmax(-1)).sum().item() / 24
    assert ["could hide a fault" in str(report) for report in reports.values()] == [False, True]
    assert tracediff.compare(candidate, candidate).to_dict()["predictions"] == []
