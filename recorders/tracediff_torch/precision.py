"""Where a GPU rounds the operands of float32 products to TF32."""

from typing import Any

import torch
from torch import nn


def uses_tf32(module: Any) -> bool:
    """Of a module's own convolution or recurrence, for which cuDNN does so by default."""
    own = [t for t in (*module._parameters.values(), *module._buffers.values()) if t is not None]
    on_gpu = [tensor for tensor in own if tensor.is_cuda and not nn.parameter.is_lazy(tensor)]
    if not (on_gpu and torch.backends.cudnn.enabled):
        return False
    if isinstance(module, nn.RNNBase):
        return _is_tf32("rnn")
    # A weight that is worked out at each call, as under weight_norm, is no parameter.
    is_convolution = isinstance(module, nn.modules.conv._ConvNd)
    is_filter = (t.ndim > 2 and t.shape[0] > 1 and t.dtype is torch.float32 for t in on_gpu)
    return (is_convolution or any(is_filter)) and _is_tf32("conv")


def matmul_precision() -> str:
    """As `torch.get_float32_matmul_precision`, which raises once the newer flags have been set."""
    if getattr(torch.backends.cuda.matmul, "fp32_precision", None) == "tf32":
        return "high"
    try:
        return str(torch.get_float32_matmul_precision())
    except RuntimeError:
        return "highest"


def _is_tf32(operation: str) -> bool:
    flags = getattr(torch.backends.cudnn, operation, None)  # Each has its own since PyTorch 2.9.
    return bool(flags.fp32_precision == "tf32" if flags else torch.backends.cudnn.allow_tf32)
