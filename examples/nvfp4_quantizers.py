"""Three NVFP4 quantisers, torchao's, MLX's and one in NumPy, on the cases of one example."""

import ml_dtypes
import mlx.core as mx
import numpy as np
import torch
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

import tracediff


def largest(x):
    return np.float32(np.abs(x).max() or 1)


def in_torchao(x):
    scale = torch.tensor(largest(x)) / (6 * 448)
    values = torch.tensor(x).contiguous()
    return NVFP4Tensor.to_nvfp4(values, per_tensor_scale=scale, is_swizzled_scales=True)


def in_mlx(x):
    amax = largest(x)
    codes, scales = mx.quantize(mx.array(x), mode="nvfp4", global_scale=mx.array(amax))
    return tracediff.Quantized("nvfp4", codes, scales, amax=amax)


def in_numpy(x):
    blocks, global_scale = x.reshape(len(x), -1, 16), largest(x) / np.float32(6 * 448)
    scales = (np.abs(blocks).max(-1) / 6 / global_scale).astype(ml_dtypes.float8_e4m3fn)
    steps = scales.astype(np.float32)[..., None] * global_scale
    codes = (blocks / np.where(steps, steps, 1)).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
    return tracediff.Quantized("nvfp4", codes.reshape(x.shape), scales, amax=largest(x))


example = np.random.default_rng(0).standard_normal((100, 64), np.float32)
traces = {q: f"traces/nvfp4/{q.__name__}" for q in (in_numpy, in_torchao, in_mlx)}
for quantizer, trace in traces.items():
    with tracediff.record(trace, force=True):
        tracediff.sweep(quantizer, example, name="nvfp4", sizes={"x.shape[1]": range(16, 513, 16)})

report = tracediff.compare(*traces.values())
print(report)
raise SystemExit(not report.passed)
