"""Three NVFP4 quantisers, torchao's, MLX's and one in NumPy, on the same inputs."""

from itertools import product

import ml_dtypes
import mlx.core as mx
import numpy as np
import torch
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

import tracediff

SHAPES, SEEDS = [(128, 64), (100, 48), (256, 128)], range(3)
INPUTS = {
    "zeros": lambda random, shape: np.zeros(shape),
    "ones": lambda random, shape: np.ones(shape),
    "0/1": lambda random, shape: random.integers(2, size=shape),
    "normal": lambda random, shape: random.standard_normal(shape),
}


def in_torchao(x, amax):
    scale = torch.tensor(amax) / (6 * 448)
    return NVFP4Tensor.to_nvfp4(torch.tensor(x), per_tensor_scale=scale, is_swizzled_scales=True)


def in_mlx(x, amax):
    codes, scales = mx.quantize(mx.array(x), mode="nvfp4", global_scale=mx.array(amax))
    return tracediff.Quantized("nvfp4", codes, scales, amax=amax)


def in_numpy(x, amax):
    blocks, global_scale = x.reshape(len(x), -1, 16), amax / np.float32(6 * 448)
    scales = (np.abs(blocks).max(-1) / 6 / global_scale).astype(ml_dtypes.float8_e4m3fn)
    steps = scales.astype(np.float32)[..., None] * global_scale
    codes = (blocks / np.where(steps, steps, 1)).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
    return tracediff.Quantized("nvfp4", codes.reshape(x.shape), scales, amax=amax)


def record(quantizer, kinds, name):
    trace = f"traces/nvfp4/{name}-{quantizer.__name__.removeprefix('in_')}"
    quantize = tracediff.kernel(quantizer, name="quantize")
    with tracediff.record(trace, force=True):
        for kind, shape, seed in product(kinds, SHAPES, SEEDS):
            x = INPUTS[kind](np.random.default_rng(seed), shape).astype(np.float16)
            with tracediff.case(input=kind, shape=shape, seed=seed):
                quantize(x.astype(np.float32), np.float32(np.abs(x).max() or 1))
    return trace


# Where no value is near a threshold, no code may differ. Elsewhere the order of rounding decides.
for name, kinds, share in [("exact", ["zeros", "ones", "0/1"], 0), ("normal", ["normal"], 0.001)]:
    traces = [record(quantizer, kinds, name) for quantizer in (in_numpy, in_torchao, in_mlx)]
    report = tracediff.compare(*traces, tol=f"logits:mismatch_fraction={share}")
    print(report, end="\n\n")
    if not report.passed:
        raise SystemExit(1)
