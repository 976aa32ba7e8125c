"""Where a device rounds the operands of float32 products, or autocast narrows them."""

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from tracediff.recorder import Array, measured_products, rounding_note

_DEVICES = ("cuda", "cpu", "mps", "xla", "xpu")
_EXACT = ("highest", "ieee", "none")
_PRODUCTS_OFF = "set torch's float32 matmul precision to 'highest', with no automatic casts"
_CUDNN_OFF = "set torch.backends.cudnn.allow_tf32 = False"


class Products:
    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._measured: dict[Hashable, str] = {}

    def of(self, operand: Any, weights: Sequence[Any]) -> str:
        """As the flags are now, since a program may change them around one layer."""
        device, flag = operand.device, _flag(operand.device.type)
        if device.type == "meta" or (device.type == "cpu" and flag in _EXACT):
            return ""
        if (device, flag) not in self._measured:
            found = self._measured[device, flag] = self._measure(device, flag)
            if found:
                self._note(rounding_note(str(device), found, _PRODUCTS_OFF))
        has_filter = any(_is_filter(weight.shape) for weight in weights)
        return self._measured[device, flag] or self._in_cudnn(operand, "conv" * has_filter)

    def of_module(self, module: Any) -> str:
        """A weight that is worked out at each call, as under weight_norm, shows no filter."""
        kinds = {"rnn": nn.RNNBase, "conv": nn.modules.conv._ConvNd}
        operation = next((name for name, kind in kinds.items() if isinstance(module, kind)), "")
        weights = module.parameters() if operation else ()
        own = (x for x in weights if not nn.parameter.is_lazy(x) and x.dtype is torch.float32)
        weight = next(own, None)
        return "" if weight is None else self._in_cudnn(weight, operation)

    def _measure(self, device: Any, flag: str) -> str:
        try:
            return measured_products(partial(_multiply, device))
        except (RuntimeError, AssertionError, ImportError):  # Such as a device with no memory left.
            self._note(f"no product could be tried on {device}, so torch's flags were trusted")
            return "" if flag in _EXACT else "tfloat32"

    def _in_cudnn(self, operand: Any, operation: str) -> str:
        """It picks a kernel for each shape, so no one trial would speak for the rest."""
        cudnn = torch.backends.cudnn
        if not (operation and operand.is_cuda and cudnn.enabled):
            return ""
        flags = getattr(cudnn, operation, None)  # Each has its own since PyTorch 2.9.
        if not (flags.fp32_precision == "tf32" if flags else cudnn.allow_tf32):
            return ""
        self._note(rounding_note("cuDNN", "tfloat32", _CUDNN_OFF))
        return "tfloat32"


def autocast_devices() -> Iterator[str]:
    """Those for which it is on. A package may add one, as torch-neuronx does."""
    return filter(torch.is_autocast_enabled, (*_DEVICES, torch._C._get_privateuse1_backend_name()))


def use_true_float32() -> None:
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    os.environ["TRITON_F32_DEFAULT"] = "ieee"


def _is_filter(shape: Sequence[int]) -> bool:
    """And not a table of positions, or a stack of experts, which are fewer than they are wide."""
    return len(shape) > 2 and shape[0] > 1 and (len(shape) > 3 or shape[0] >= min(shape[1:]))


def _flag(device: str) -> str:
    """The old getter raises once a new flag is set."""
    backend = torch.backends.mkldnn if device == "cpu" else torch.backends.cuda
    if newer := getattr(getattr(backend, "matmul", None), "fp32_precision", None):
        return str(newer)
    return str(torch.get_float32_matmul_precision())


def _multiply(device: Any, a: Array, b: Array) -> Any:
    is_cast = device.type in autocast_devices()
    plain = torch.autocast(device.type, enabled=False) if is_cast else torch.no_grad()
    with plain, _disable_current_modes(), torch._C._DisableFuncTorch():
        return (
            (torch.from_numpy(a).to(device) @ torch.from_numpy(b).to(device)).cpu().float().numpy()
        )
