"""PyTorch's tensors, copied to the host bit for bit."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch._C import _functorch
from torch._subclasses.fake_tensor import is_fake
from torch.utils.dlpack import to_dlpack

from tracediff.recorder import (
    Array,
    HostTensor,
    InputWatch,
    Quantized,
    Tensors,
    UnreadableError,
    dtype_named,
    is_a,
)
from tracediff_torch.call_graphs import CallGraph
from tracediff_torch.lazy import LazyQueue
from tracediff_torch.precision import Products, use_true_float32
from tracediff_torch.quantized import as_quantized, decoded, is_torchao
from tracediff_torch.shards import local_part
from tracediff_torch.stand_ins import loaded

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_IN_NUMPY = {torch.float64, torch.float32, torch.float16, torch.int64, torch.int32, torch.bool}


class TorchTensors(Tensors):
    def __init__(self, flush: Callable[[], None], lazy: LazyQueue, products: Products) -> None:
        self.loss_scale = 1.0
        """The factor that a gradient scaler has put on the gradients now being computed."""
        self._flush = flush
        self._lazy, self._products = lazy, products
        self._devices: set[Any] = set()

    def is_tensor(self, value: object) -> bool:
        return is_a(value, torch.Tensor)

    def dtype(self, tensor: Any) -> str:
        return _name_of(tensor.dtype)

    def to_host(self, tensor: Any) -> HostTensor:
        tensor = loaded(tensor)
        self._devices.add(tensor.device)
        if (found := decoded(tensor)) is not None:
            return replace(host_tensor(found[0]), dtype=found[1])
        return host_tensor(tensor)

    def products(self, inputs: Sequence[Any], weights: Sequence[Any]) -> str:
        return self._products.of([*inputs, *weights][0], weights)

    def use_true_float32(self) -> None:
        use_true_float32()

    def as_quantized(self, tensor: Any) -> Quantized | None:
        return as_quantized(tensor)

    def environment(self) -> Mapping[str, Any]:
        facts = {"torch": str(torch.__version__), "threads": torch.get_num_threads()}
        facts["devices"] = sorted(map(_device_name, self._devices))
        facts["deterministic"] = torch.are_deterministic_algorithms_enabled()
        return facts

    def watch_gradient(self, tensor: Any, receive: Callable[[Any], Any]) -> Any:
        if tensor.grad_fn is None:
            return None
        # Unlike retain_grad and module hooks, a tensor's hook survives in-place changes.
        tensor.register_hook(partial(self._pass_on, receive))
        return tensor

    def watch_inputs(
        self, inputs: Sequence[Any], receivers: Sequence[Callable[[Any], Any]]
    ) -> InputWatch:
        unscaled = [partial(self._pass_on, receive) for receive in receivers]
        return InputWatch(end=CallGraph(inputs, unscaled).watch)

    def substitute(self, tensor: Any, values: Array, where: Array | None) -> Any:
        given = torch.tensor(values).to(tensor.dtype).to(tensor.device)  # MPS has no float64.
        own = _padded(tensor.detach())
        if given.shape != own.shape:
            return given
        if where is not None:
            given = given.where(torch.tensor(where, device=tensor.device), own)
        # A clone keeps the strides, and hands its gradient back whatever it is then filled with.
        result = tensor.clone()
        if tensor.is_nested:
            for row, padded in zip(result.detach().unbind(), given, strict=True):
                row.copy_(padded[tuple(map(slice, row.shape))])
        else:
            result.data.copy_(given)
        return result

    def convert(self, tensor: Any, dtype: str) -> Any:
        return tensor.to(getattr(torch, dtype))

    def wider_type(self, argument: object) -> Any:
        return torch.float32 if argument is torch.bfloat16 or argument is torch.float16 else None

    def with_bits(self, tensor: Any, change: Callable[[Any], Any]) -> Any:
        # This runs below autograd, whose kernels come by here themselves.
        bits = change(tensor.view(torch.int32))
        return bits.view(torch.float32)

    def memory_of(self, tensor: Any) -> object:
        return tensor.untyped_storage()

    def copy(self, tensor: Any) -> Any:
        return tensor.detach().clone()

    def can_sample(self, tensor: Any) -> bool:
        if type(tensor) not in _PLAIN_TYPES or tensor.layout != torch.strided:
            return False
        is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor.is_xla
        return not (is_special or _functorch.is_functorch_wrapped_tensor(tensor))

    def part(self, tensor: Any, index: tuple[slice, ...]) -> Any:
        return tensor.detach()[index]

    def is_trained_in_place(self, tensor: Any) -> bool:
        return bool(tensor.is_leaf and tensor.requires_grad)

    def input_gradient(self, tensor: Any) -> Any:
        return tensor.grad if type(tensor) is torch.Tensor and tensor.is_leaf else None

    def write_into(self, tensor: Any, values: Any) -> None:
        tensor.data.copy_(values)

    def _pass_on(self, receive: Callable[[Any], Any], gradient: Any) -> Any:
        seen = self.unscaled(gradient)
        fed = receive(seen)
        return None if fed is seen else (fed * self.loss_scale).to(gradient.dtype)

    def unscaled(self, tensor: Any) -> Any:
        return tensor if tensor is None or self.loss_scale == 1 else tensor / self.loss_scale

    def random_state(self) -> object:
        generators = [torch.default_generator, *torch.cuda.default_generators]
        with torch._C._DisableFuncTorch():
            states = [generator.get_state() for generator in generators]
            states += [_random_state(x) for x in self._devices if x.type not in ("cpu", "cuda")]
            return [x.numpy().tobytes() if self.is_tensor(x) else x for x in states]

    def defer(self, action: Callable[[Sequence[Any]], None], values: Sequence[Any]) -> bool:
        self._flush()
        self._devices.update(x.device for x in values[:1] if self.is_tensor(x))
        return self._lazy.defer(action, values)


def host_tensor(tensor: Any) -> HostTensor:
    if _is_plain_on_cpu(tensor):
        return HostTensor(_as_numpy(tensor.detach()), _name_of(tensor.dtype))
    tensor, placement = local_part(tensor)
    try:
        # Under torch.func, every operation would otherwise wrap its result again.
        with torch._C._DisableFuncTorch():
            dense = _dense(tensor).cpu().resolve_conj().resolve_neg()
            dtype = _name_of(dense.dtype)
            stored_as = dtype_named(dtype).stored_as or f"uint{8 * dense.element_size()}"
            bits = _as_numpy(dense.view(getattr(torch, stored_as)))
            return HostTensor(bits, dtype, placement=placement.as_record() if placement else None)
    except (RuntimeError, TypeError, AttributeError) as error:
        first_line = str(error).partition("\n")[0]
        raise UnreadableError(f"a {type(tensor).__name__} has no bits: {first_line}") from None


def overwrite(tensors: Iterable[Any], replacements: Mapping[int, Any]) -> None:
    for tensor in tensors:
        if id(tensor) in replacements:
            values = replacements[id(tensor)].detach()
            # What is made in inference mode could not be trained later.
            with torch.inference_mode(False):
                tensor.data = values.clone() if values.is_inference() else values


def has_no_values(value: object) -> bool:
    tensor: Any = value
    return isinstance(value, torch.Tensor) and bool(tensor.is_meta or is_fake(tensor))


class _Memory:
    """A tensor's memory, for NumPy to share. `Tensor.numpy` would forbid ever resizing it."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, **_: object) -> Any:
        return to_dlpack(self._tensor)


def _as_numpy(tensor: Any) -> Array:
    return np.from_dlpack(_Memory(tensor))


def _is_plain_on_cpu(tensor: Any) -> bool:
    """Whether NumPy can take it as it is, as it can most tensors."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.dtype in _IN_NUMPY
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg() or torch._is_functional_tensor(tensor))
        and not _functorch.is_functorch_wrapped_tensor(tensor)
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._len_torch_dispatch_stack()
    )


@cache
def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _dense(tensor: Any) -> Any:
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            raise UnreadableError("they were inside torch.vmap")
        tensor = _functorch.get_unwrapped(tensor)
    if has_no_values(tensor):
        raise UnreadableError("they are meta or fake tensors, which have no values")
    tensor = _padded(tensor.detach())
    if tensor.is_quantized or (is_torchao(tensor) and hasattr(tensor, "dequantize")):
        return tensor.dequantize()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _padded(tensor: Any) -> Any:
    return tensor.to_padded_tensor(0.0) if tensor.is_nested else tensor


def _random_state(device: Any) -> Any:
    home = sys.modules.get("torch_xla.core.xla_model") if device.type == "xla" else None
    read = getattr(home or getattr(torch, device.type, None), "get_rng_state", None)
    return read(str(device)) if read else None


def _device_name(device: Any) -> str:
    return (
        f"{device} {torch.cuda.get_device_name(device)}" if device.type == "cuda" else str(device)
    )
