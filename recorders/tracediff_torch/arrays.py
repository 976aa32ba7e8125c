"""Makes PyTorch's tensors for a kernel's cases."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tracediff.recorder import Array, Arrays, HostTensor, Quantized, Weighted
from tracediff_torch.quantized import as_quantized
from tracediff_torch.tensors import host_tensor


class TorchArrays(Arrays):
    name = "PyTorch"

    def owns(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def to_host(self, tensor: Any) -> HostTensor:
        return host_tensor(tensor)

    def made(self, values: Array, like: Any) -> Any:
        host = HostTensor.of(values)
        tensor = torch.tensor(host.bits).view(getattr(torch, host.dtype))
        if not self.owns(like) or (like.is_mps and tensor.dtype is torch.float64):
            return tensor
        return tensor.to(like.device)

    def strided(self, flat: Any, shape: Sequence[int], strides: Sequence[int], offset: int) -> Any:
        return flat.as_strided(shape, strides, offset)

    def differentiate(
        self, function: Callable[[Sequence[Any]], Weighted], primals: Sequence[Any]
    ) -> Sequence[Any]:
        leaves = [primal.detach().requires_grad_() for primal in primals]
        with torch.enable_grad():
            weighted = [pair for pair in function(leaves) if pair[0].requires_grad]
            if weighted:
                torch.autograd.backward(*zip(*weighted, strict=True))
        return [leaf.grad for leaf in leaves]

    def asks_for_gradient(self, tensor: Any) -> bool:
        return bool(tensor.requires_grad)

    def as_quantized(self, tensor: Any) -> Quantized | None:
        return as_quantized(tensor)

    def write_into(self, tensor: Any, values: Any) -> Any:
        return tensor.copy_(values)
