"""NumPy's arrays, which need no recorder, and types that hold several values in each element."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tracediff.capture.objects import is_a
from tracediff.capture.recorder import Tensors, UnreadableError
from tracediff.trace.arrays import raw_bytes
from tracediff.trace.dtypes import Array, HostTensor, dtype_named
from tracediff.trace.quantized.bit_streams import unpacked

_ARRAYS = np.ndarray | np.generic
_LANES = re.compile(r"(float(4|8)_\w+)_x\d")


class NumpyTensors(Tensors):
    def is_tensor(self, value: Any) -> bool:
        return is_a(value, _ARRAYS) and value.dtype.kind not in "OSUT"

    def dtype(self, tensor: Any) -> str:
        return np.asarray(tensor).dtype.name

    def to_host(self, tensor: Any) -> HostTensor:
        try:
            return HostTensor.of(np.asarray(tensor))
        except TypeError as error:
            raise UnreadableError(error) from None

    def environment(self) -> Mapping[str, Any]:
        return {}

    def watch_gradient(self, tensor: Any, receive: Callable[[Any], Any]) -> Any:
        return None

    def random_state(self) -> object:
        return None

    def substitute(self, tensor: Any, values: Array, where: Array | None) -> Any:
        given = values.astype(tensor.dtype)
        return given if where is None else np.where(where, given, tensor)

    def convert(self, tensor: Any, dtype: str) -> Any:
        return tensor.astype(dtype)

    def copy(self, tensor: Any) -> Any:
        return tensor.copy()


def one_value_an_element(tensor: HostTensor) -> HostTensor:
    """A type such as float4_e2m1fn_x4 becomes its element type, along a longer last axis."""
    lanes = _LANES.fullmatch(tensor.dtype)
    if lanes is None or dtype_named(lanes[1]).kind != "float" or not tensor.bits.size:
        return tensor
    stream, bits = raw_bytes(tensor.bits), int(lanes[2])
    values = unpacked(stream, bits, 0, stream.size * 8 // bits)
    return HostTensor(values.reshape(*tensor.bits.shape[:-1], -1), lanes[1])
