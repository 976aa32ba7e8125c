"""MLX's arrays, copied to the host bit for bit."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import mlx.core as mx
import numpy as np

from tracediff.recorder import (
    Array,
    HostTensor,
    InputWatch,
    Leaf,
    Session,
    Tensors,
    UnreadableError,
    find_leaves,
    is_a,
    measured_products,
    rounding_note,
)

_HALF_TYPES = (mx.bfloat16, mx.float16)


class MlxTensors(Tensors):
    def __init__(self, session: Session) -> None:
        self._note, self._functional = session.note, session.functional
        self._on_gpu: str | None = None

    def is_tensor(self, value: object) -> bool:
        return is_array(value)

    def dtype(self, tensor: Any) -> str:
        return _type_of(tensor)

    def to_host(self, tensor: Any) -> HostTensor:
        return host_tensor(tensor)

    def environment(self) -> Mapping[str, Any]:
        return {"mlx": mx.__version__, "mlx_device": mx.default_device().type.name}

    def products(self, inputs: Sequence[Any], weights: Sequence[Any]) -> str:
        """CUDA and the newer Macs use TF32. The switch is read only once, so this cannot change."""
        if not is_on_gpu():
            return ""
        if self._on_gpu is None:
            self._on_gpu = measured_products(lambda a, b: np.array(mx.array(a) @ mx.array(b)))
            if self._on_gpu:
                self._note(rounding_note("the GPU", self._on_gpu, "set MLX_ENABLE_TF32=0"))
        return self._on_gpu

    def use_true_float32(self) -> None:
        os.environ["MLX_ENABLE_TF32"] = "0"

    def watch_gradient(self, tensor: Any, receive: Callable[[Any], Any]) -> Any:
        if not (self._functional.is_differentiating and mx.issubdtype(tensor.dtype, mx.floating)):
            return None

        def backward(_primal: Any, gradient: Any, _output: Any) -> Any:
            return receive(gradient).astype(gradient.dtype)

        identity = mx.custom_function(lambda value: value)
        identity.vjp(backward)
        return identity(tensor)

    def watch_inputs(
        self, inputs: Sequence[Any], receivers: Sequence[Callable[[Any], Any]]
    ) -> InputWatch:
        stand_ins = super().watch_inputs(inputs, receivers).stand_ins

        def write_back(_: Sequence[Any]) -> None:
            """What the call has written into a stand-in must reach its caller."""
            with suppress(ValueError):  # Inside mx.vmap, nothing can be read.
                for tensor in (x for x in inputs if id(x) in stand_ins):
                    if not mx.array_equal(tensor, stand_ins[id(tensor)], equal_nan=True):
                        tensor[...] = stand_ins[id(tensor)]

        return InputWatch(stand_ins, write_back)

    def substitute(self, tensor: Any, values: Array, where: Array | None) -> Any:
        given = mx.array(values).astype(tensor.dtype)
        if given.shape != tensor.shape:
            return given
        if where is not None:
            given = mx.where(mx.array(where), given, mx.stop_gradient(tensor))
        if not mx.issubdtype(tensor.dtype, mx.floating):
            return given
        swap = mx.custom_function(lambda _own, given: mx.array(given))
        swap.vjp(lambda _primals, gradient, _output: (gradient, mx.zeros_like(gradient)))
        return swap(tensor, given)

    def convert(self, tensor: Any, dtype: str) -> Any:
        return tensor.astype(getattr(mx, dtype))

    def wider_type(self, argument: object) -> Any:
        return mx.float32 if is_a(argument, mx.Dtype) and argument in _HALF_TYPES else None

    def with_bits(self, tensor: Any, change: Callable[[Any], Any]) -> Any:
        def changed(value: Any) -> Any:
            return change(mx.stop_gradient(value).view(mx.int32)).view(mx.float32)

        both_ways = mx.custom_function(changed)
        both_ways.vjp(lambda _primal, gradient, _output: changed(gradient))
        return both_ways(tensor)

    def copy(self, tensor: Any) -> Any:
        return mx.array(tensor)

    def can_sample(self, tensor: Any) -> bool:
        return True

    def part(self, tensor: Any, index: tuple[slice, ...]) -> Any:
        return tensor[index] if index else mx.array(tensor)

    def random_state(self) -> object:
        try:
            return mx.random.state[0].tolist()
        except (ValueError, RuntimeError):  # The state is part of a function being compiled.
            return None


def host_tensor(tensor: Any) -> HostTensor:
    bits = tensor.view(mx.uint16) if tensor.dtype == mx.bfloat16 else tensor
    try:
        mx.eval(bits)
    except (ValueError, RuntimeError) as error:
        if "[eval]" not in str(error):
            raise
        raise UnreadableError(
            "they were inside mx.vmap, or inside a function that a module compiles"
        ) from None
    return HostTensor(np.asarray(bits), _type_of(tensor))


def _type_of(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("mlx.core.")


def is_on_gpu() -> bool:
    return bool(mx.default_device().type == mx.gpu)


def arrays_in(tree: Any) -> list[Leaf]:
    return find_leaves(tree, is_array)


def is_array(value: object) -> bool:
    return is_a(value, mx.array)
