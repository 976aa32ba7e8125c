"""A small ResNet: transformers' in NCHW, and the weights for its NHWC ports."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.ports.port import Port

STEM, CLASSES = 16, 10
BLOCKS = ((16, 16, 1), (16, 16, 1), (16, 32, 2), (32, 32, 1), (32, 48, 2))
"""The channels in, the channels out and the stride of each residual block."""


def images(seed: int = 0, batch: int = 2, size: int = 64) -> Any:
    """NHWC. At the default size one stage is 16 x 16 x 16, so shapes cannot tell its layout."""
    return np.random.default_rng(seed).standard_normal((batch, size, size, 3), np.float32)


def torch_model(seed: int = 0) -> Any:
    config = transformers.ResNetConfig(
        embedding_size=STEM,
        hidden_sizes=[16, 32, 48],
        depths=[2, 2, 1],
        layer_type="basic",
        num_labels=CLASSES,
    )
    torch.manual_seed(seed)
    model = transformers.ResNetForImageClassification(config).eval()
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            tensor.normal_(0, 1.2 / math.sqrt(tensor[0].numel()))
        elif tensor.ndim:
            tensor.add_((0.1 if name.endswith("var") else 0.2) * torch.randn_like(tensor))
    return model


def in_torch(pixels: Any, dtype: str = "float32", seed: int = 0) -> Port:
    model = torch_model(seed).to(getattr(torch, dtype))
    given = torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous().to(getattr(torch, dtype))
    return Port(model, torch.no_grad()(lambda: model(given)))


def units(model: Any) -> Iterator[dict[str, Any]]:
    """Each convolution with its batch norm: the stem, then each block's shortcut and two others."""
    for module in model.modules():
        if hasattr(module, "convolution"):
            norm = {k: v.numpy() for k, v in module.normalization.state_dict().items() if v.ndim}
            yield norm | {"kernel": module.convolution.weight.detach().numpy()}


def head(model: Any) -> dict[str, Any]:
    return {name: value.numpy() for name, value in model.classifier[1].state_dict().items()}
