"""The decoders against those of MLX, torchao and torch themselves."""

import warnings

import jax
import ml_dtypes
import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.prototype.mx_formats.utils import to_blocked
from torchao.quantization import (
    Float8Tensor,
    Int8Tensor,
    IntxUnpackedToInt8Tensor,
    PerGroup,
    PerRow,
    PerTensor,
)

import tracediff
from tracediff import Quantized

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).standard_normal((200, 192), np.float32)
T = torch.tensor(X)
SCALE = T.abs().max() / 2688
TORCHAO = {
    "nvfp4": lambda: NVFP4Tensor.to_nvfp4(T),
    "nvfp4 two-level": lambda: NVFP4Tensor.to_nvfp4(T, per_tensor_scale=SCALE),
    "nvfp4 swizzled": lambda: NVFP4Tensor.to_nvfp4(T[:, :48].contiguous(), is_swizzled_scales=True),
    "nvfp4 transposed": lambda: NVFP4Tensor.to_nvfp4(T, is_swizzled_scales=True).t(),
    "nvfp4 batched": lambda: NVFP4Tensor.to_nvfp4(
        T[:128].view(3, 128, -1), is_swizzled_scales=True
    ),
    "mxfp4": lambda: MXTensor.to_mx(T, torch.float4_e2m1fn_x2),
    "mxfp4 transposed": lambda: MXTensor.to_mx(T, torch.float4_e2m1fn_x2).t(),
    "mxfp8 swizzled": lambda: MXTensor.to_mx(T, torch.float8_e4m3fn, is_swizzled_scales=True),
    "mxfp8_e5m2": lambda: MXTensor.to_mx(T, torch.float8_e5m2),
    "qint8 per tensor": lambda: Int8Tensor.from_hp(T, PerTensor()),
    "qint8 per channel": lambda: Int8Tensor.from_hp(T, PerRow()),
    "qint8 per group": lambda: Int8Tensor.from_hp(T, PerGroup(32)),
    "qint4": lambda: IntxUnpackedToInt8Tensor.from_hp(T, (1, 32), torch.int4),
    "fp8": lambda: Float8Tensor.from_hp(T),
}


def stored(path, value):
    with tracediff.record(path):
        tracediff.log("w", value)
    [entry] = tracediff.open(path)
    return entry


def assert_decodes(entry, dtype, expected):
    assert (entry.dtype, entry.shape) == (dtype, tuple(expected.shape))
    np.testing.assert_allclose(entry.read(), expected, rtol=3e-7, atol=3e-7 * ("affine" in dtype))


@pytest.mark.parametrize("name", TORCHAO)
def test_torchaos_tensors_are_recognised(tmp_path, name):
    tensor = TORCHAO[name]()
    assert_decodes(stored(tmp_path, tensor), name.split()[0], tensor.dequantize().float())


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_torchs_own_int8(tmp_path, axis):
    x = T.reshape(8, 25, 192)
    with warnings.catch_warnings(action="ignore"):  # They are deprecated.
        if axis is None:
            tensor = torch.quantize_per_tensor(x, 0.03, 120, torch.quint8)
        else:
            points = torch.arange(x.shape[axis])
            tensor = torch.quantize_per_channel(x, 0.03 + points / 100, points, axis, torch.qint8)
    assert_decodes(stored(tmp_path, tensor), str(tensor.dtype)[6:], tensor.dequantize())


@pytest.mark.parametrize(
    ("mode", "bits"),
    [*(("affine", bits) for bits in (2, 3, 4, 5, 6, 8)), ("mxfp4", 4), ("mxfp8", 8), ("nvfp4", 4)],
)
def test_mlxs_modules_are_recognised(tmp_path, mode, bits):
    layer = mlx.nn.QuantizedLinear(192, 200, bits=bits, mode=mode)
    with tracediff.record(tmp_path):
        layer(mx.array(X))
    weights = {e.name: e for e in tracediff.open(tmp_path) if e.stage == "parameters"}
    parts = layer.weight, layer.scales, layer.get("biases")
    expected = mx.dequantize(*parts, bits=bits, mode=mode, dtype=mx.float32)
    assert set(weights) == {"weight", "bias"}
    assert_decodes(weights["weight"], f"affine{bits}" if mode == "affine" else mode, expected)


def test_a_large_tensor_with_mlxs_global_scale(tmp_path):
    x = mx.array(np.tile(X, (30, 1)))
    amax = mx.abs(x).max()
    codes, scales = mx.quantize(x, mode="nvfp4", global_scale=amax)
    expected = mx.dequantize(codes, scales, mode="nvfp4", global_scale=amax, dtype=mx.float32)
    assert_decodes(
        stored(tmp_path, Quantized("nvfp4", codes, scales, amax=amax)), "nvfp4", expected
    )


def test_known_bytes(tmp_path):
    codes, scale = np.frombuffer(bytes.fromhex("20426476a88a00fe"), np.uint8), np.uint8([0x7E])
    values = np.array([0, 1, 1, 2, 2, 4, 4, 6, 0, -1, -1, 0, 0, 0, -4, -6])
    assert_decodes(
        stored(tmp_path / "a", Quantized("nvfp4", codes, scale, amax=6)), "nvfp4", values
    )
    other = Quantized("nvfp4", codes, scale, amax=6, amax_divisor=1792, high_nibble_first=True)
    assert_decodes(stored(tmp_path / "b", other), "nvfp4", 1.5 * values[np.arange(16) ^ 1])


@pytest.mark.parametrize("transposed", [False, True])
def test_padded_and_swizzled_bytes(tmp_path, transposed):
    padded = NVFP4Tensor.to_nvfp4(torch.nn.functional.pad(T[:100, :48], (0, 16, 0, 28), value=9))
    expected = padded.dequantize()[:100, :48]
    expected = expected.T if transposed else expected
    layout = {"shape": expected.shape, "swizzled": True, "transposed": transposed}
    declared = Quantized("nvfp4", padded.qdata, to_blocked(padded.scale).flatten(), **layout)
    assert_decodes(stored(tmp_path, declared), "nvfp4", expected)


def test_square_blocks_are_the_same_compact_or_repeated(tmp_path):
    codes, scales = X[:32, :48].astype(ml_dtypes.float4_e2m1fn), np.abs(X[:2, :3])
    scales = scales.astype(ml_dtypes.float8_e4m3fn)
    compact = stored(tmp_path / "a", Quantized("nvfp4", codes, scales))
    repeated = stored(tmp_path / "b", Quantized("nvfp4", codes, scales.repeat(16, 0)))
    expected = codes.astype("f4") * scales.astype("f4").repeat(16, 0).repeat(16, 1)
    assert_decodes(compact, "nvfp4", expected)
    assert compact.checksum == repeated.checksum


def test_codes_from_compiled_jax(tmp_path):
    @jax.jit
    def quantize(x):
        tracediff.log("w", Quantized("qint8", (x * 20).round().astype("int8"), 0.05))

    with tracediff.record(tmp_path):
        quantize(X)
    assert_decodes(tracediff.open(tmp_path).entries[0], "qint8", np.round(X * 20) * 0.05)


BYTES = np.zeros((8, 8), np.uint8)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Quantized("nvpf4", BYTES, BYTES), "Did you mean 'nvfp4'"),
        (lambda: Quantized("nvfp4", BYTES, np.zeros(512, "u1")), "'w'.*add swizzled=True"),
        (lambda: Quantized("nvfp4", BYTES, BYTES[:, :1], shape=(9, 16)), "do not hold"),
        (lambda: Quantized("nvfp4", X, BYTES), "Give the raw bytes"),
        (lambda: Quantized("nvfp4", BYTES, BYTES, biases=BYTES), "has no biases"),
        (lambda: Quantized("nvfp4", BYTES, BYTES, amax=1, global_scale=1), "Keep one"),
        (lambda: Quantized("qint8", BYTES, np.ones(8)), r"scales\[:, None\]"),
        (lambda: Quantized("affine3", BYTES, np.ones(1)), "no whole number"),
    ],
)
def test_a_declaration_that_does_not_fit_is_refused(tmp_path, declare, message):
    with pytest.raises(tracediff.TracediffError, match=message):
        stored(tmp_path, declare())
