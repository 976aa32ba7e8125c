"""Dilated causal depthwise 1-D convolution with bias and leaky ReLU on float16, in Triton."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from benchmarks.kernels.drawing import floats, normal, size, tensor

CHANNELS = 128
STEPS = 128
SLOPE = 0.1


def reference(x: Any, weight: Any, bias: Any, dilation: int) -> Any:
    channels, taps = weight.shape
    padded = torch.nn.functional.pad(x.float(), ((taps - 1) * dilation, 0))
    y = torch.nn.functional.conv1d(
        padded, weight.float()[:, None, :], bias.float(), dilation=dilation, groups=channels
    )
    return torch.nn.functional.leaky_relu(y, SLOPE).to(x.dtype)


@triton.jit
def conv_kernel(
    x_ptr: Any,
    w_ptr: Any,
    b_ptr: Any,
    y_ptr: Any,
    lanes: Any,
    channels: Any,
    length: Any,
    stride_b: Any,
    stride_c: Any,
    stride_t: Any,
    dilation: Any,
    slope: Any,
    taps: tl.constexpr,
    block_c: tl.constexpr,
    block_t: tl.constexpr,
) -> None:
    lane = tl.program_id(0).to(tl.int64) * block_c + tl.arange(0, block_c)
    time = tl.program_id(1).to(tl.int64) * block_t + tl.arange(0, block_t)
    batch = lane // channels
    channel = lane % channels
    inside = (lane[:, None] < lanes) & (time[None, :] < length)
    series = x_ptr + batch * stride_b + channel * stride_c
    acc = tl.zeros((block_c, block_t), tl.float32)
    source = time
    for back in tl.static_range(taps):
        mask = inside & (source[None, :] >= 0)
        x = tl.load(series[:, None] + source[None, :] * stride_t, mask=mask, other=0.0)
        w = tl.load(w_ptr + channel * taps + (taps - 1 - back))
        acc += x.to(tl.float32) * w.to(tl.float32)[:, None]
        source = source - dilation
    acc += tl.load(b_ptr + channel).to(tl.float32)[:, None]
    y = tl.where(acc > 0, acc, acc * slope)
    tl.store(y_ptr + lane[:, None] * length + time[None, :], y, mask=inside)


def candidate(x: Any, weight: Any, bias: Any, dilation: int) -> Any:
    batch, channels, length = x.shape
    assert weight.ndim == 2 and weight.shape[:1] == bias.shape == (channels,) and dilation >= 1
    assert x.dtype == weight.dtype == bias.dtype and x.dtype in (torch.float16, torch.float32)
    y = x.new_empty((batch, channels, length))
    lanes = batch * channels
    conv_kernel[(triton.cdiv(lanes, CHANNELS), triton.cdiv(length, STEPS))](
        x,
        weight.contiguous(),
        bias.contiguous(),
        y,
        lanes,
        channels,
        length,
        x.stride(0),
        x.stride(1),
        x.stride(2),
        dilation,
        SLOPE,
        weight.shape[1],
        CHANNELS,
        STEPS,
    )
    return y


def example() -> tuple[Any, ...]:
    arrays = normal(2, 32, 64), normal(32, 4, seed=1), normal(32, seed=2)
    return (*(tensor(a, torch.float16) for a in arrays), 1)


def draw(random: np.random.Generator) -> tuple[Any, ...]:
    batch, channels, length, taps = size(random, 4), size(random), size(random), size(random, 7)
    if random.random() < 0.3:
        x = tensor(floats(random, batch, length, channels), torch.float16).transpose(1, 2)
    else:
        x = tensor(floats(random, batch, channels, length), torch.float16)
    weight = tensor(floats(random, channels, taps, widest=5), torch.float16)
    return x, weight, tensor(floats(random, channels), torch.float16), size(random, 8)
