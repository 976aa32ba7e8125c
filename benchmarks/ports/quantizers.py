"""FP4 quantisers and their decoders as kernels: torchao's, MLX's, and one in NumPy."""

from collections.abc import Callable
from itertools import product
from typing import Any

import ml_dtypes
import mlx.core as mx
import numpy as np
import torch

import tracediff
from benchmarks.ports.port import Port

SHAPES = ((256, 128), (100, 64))
OUTLIER_SHAPES = ((48, 320), (130, 96))
_RANGE = np.float32(6 * 448)


class InNumpy:
    """Written as a kernel's author would: it packs its own bytes, and decodes them again."""

    def __init__(self, format: str) -> None:
        self.format = format

    def quantize(self, x: Any) -> Any:
        blocks = x.astype(np.float32).reshape(len(x), -1, 16 if self.format == "nvfp4" else 32)
        ideal = np.abs(blocks).max(-1) / 6
        if self.format == "nvfp4":
            scales = ideal.astype(ml_dtypes.float8_e4m3fn)
        else:
            scales = np.exp2(np.ceil(np.log2(ideal))).astype(ml_dtypes.float8_e8m0fnu)
        scaled = (blocks / scales.astype(np.float32)[..., None]).clip(-6, 6)
        codes = scaled.astype(ml_dtypes.float4_e2m1fn).view(np.uint8).reshape(x.shape)
        packed = codes[:, 0::2] | codes[:, 1::2] << 4
        return tracediff.Quantized(self.format, packed, self.tiled(scales), swizzled=True)

    def dequantize(self, q: Any) -> Any:
        codes = np.stack([q.codes & 15, q.codes >> 4], axis=-1).view(ml_dtypes.float4_e2m1fn)
        rows, columns = len(codes), codes[0].size // (16 if self.format == "nvfp4" else 32)
        scales = q.scales.transpose(0, 3, 2, 1, 4).reshape(-1, 4 * q.scales.shape[1])
        blocks = codes.astype(np.float32).reshape(rows, columns, -1)
        return (blocks * scales[:rows, :columns, None].astype(np.float32)).reshape(rows, -1)

    def tiled(self, scales: Any) -> Any:
        padded = np.pad(scales.view(np.uint8), [(0, -len(scales) % 128), (0, -len(scales[0]) % 4)])
        tiles = padded.view(scales.dtype).reshape(-1, 4, 32, len(padded[0]) // 4, 4)
        return tiles.transpose(0, 3, 2, 1, 4)


def in_numpy(format: str, dtype: str, *, outliers: bool = False) -> Port:
    model = InNumpy(format)
    # Looked up late, since a fault is planted by changing the model's class.
    return _port(model, lambda x: model.quantize(x), lambda q: model.dequantize(q), dtype, outliers)


def in_torchao(format: str, dtype: str, *, two_level: bool = False, outliers: bool = False) -> Port:
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    def quantize(x: Any) -> Any:
        tensor = torch.tensor(x)
        if format == "mxfp4":
            return MXTensor.to_mx(tensor, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.RCEIL)
        scale = tensor.abs().max() / _RANGE if two_level else None
        return NVFP4Tensor.to_nvfp4(tensor, per_tensor_scale=scale)

    return _port(None, quantize, lambda q: q.dequantize(torch.float32), dtype, outliers)


def in_mlx(format: str, dtype: str, *, two_level: bool = False) -> Port:
    def quantize(x: Any) -> Any:
        amax = mx.abs(mx.array(x)).max() if two_level else None
        codes, scales = mx.quantize(mx.array(x), mode=format, global_scale=amax)
        return tracediff.Quantized(format, codes, scales, amax=amax)

    def dequantize(q: Any) -> Any:
        return mx.dequantize(q.codes, q.scales, mode=format, global_scale=q.amax, dtype=mx.float32)

    return _port(None, quantize, dequantize, dtype)


def _port(
    model: Any,
    quantize: Callable[[Any], Any],
    dequantize: Callable[[Any], Any],
    dtype: str,
    outliers: bool = False,
) -> Port:
    """The inputs are float32, with as many bits as `dtype` has: the fewer, the more ties."""

    def run() -> None:
        for shape, seed in product(OUTLIER_SHAPES if outliers else SHAPES, range(2)):
            random = np.random.default_rng(seed)
            x = (random.standard_t(3, shape) if outliers else random.normal(size=shape)).astype(
                dtype
            )
            with tracediff.case(shape=shape, seed=seed):
                packed = tracediff.kernel(quantize, name="quantize")(x.astype(np.float32))
                tracediff.kernel(dequantize, name="dequantize")(packed)

    return Port(model, run)
