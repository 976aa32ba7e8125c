"""A tensor of ggml's, as it was when its node had just run."""

import ctypes
from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType

from tracediff.recorder import Array, HostTensor, dtype_named

OVERHEAD = 368
"""What `ggml_tensor_overhead` gives in the builds whose tensors are laid out as `Tensor`."""
UNKNOWN_LAYOUT = (
    "this build of ggml lays its tensors out in a way that this version of tracediff does not "
    "know. Upgrade tracediff, or use a build of llama.cpp that docs/llama-cpp.md lists."
)
PLAIN_TYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}
_TYPES: dict[int, str] = {known.value: known.name for known in GGMLQuantizationType}
_IS_INPUT = 1


class Tensor(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("sizes", ctypes.c_int64 * 4),
        ("strides", ctypes.c_size_t * 4),
        ("operation", ctypes.c_int),
        ("parameters", ctypes.c_int32 * 16),
        ("flags", ctypes.c_int32),
        ("sources", ctypes.c_void_p * 10),
        ("view_of", ctypes.c_void_p),
        ("view_offset", ctypes.c_size_t),
        ("data", ctypes.c_void_p),
        ("name", ctypes.c_char * 64),
        ("extra", ctypes.c_void_p),
        ("padding", ctypes.c_char * 8),
    )

    @property
    def is_leaf(self) -> bool:
        return not self.operation

    @property
    def is_input(self) -> bool:
        return bool(self.flags & _IS_INPUT)


@dataclass(frozen=True, eq=False)
class Snapshot:
    address: int
    tensor: Tensor
    operation: str
    is_on_host: bool
    data: bytes
    """Empty for a weight or a cache."""

    @property
    def name(self) -> str:
        return str(self.tensor.name.decode(errors="replace"))

    @property
    def type(self) -> str:
        """Such as `F16` or `Q4_K`; empty if it is newer than the gguf package."""
        return _TYPES.get(self.tensor.type, "")

    def values(self) -> Array | None:
        """With a batch of one in front, as a framework's activations have."""
        if not (self.data and self.type in PLAIN_TYPES):
            return None
        dtype, sizes = dtype_named(PLAIN_TYPES[self.type]), self.tensor.sizes[:]
        axes = 4 if sizes[3] > 1 else 3 if sizes[2] * sizes[1] > 1 or not dtype.is_exact else 2
        shape, strides = sizes[:axes][::-1], self.tensor.strides[:axes][::-1]
        bits: Array = np.ndarray(shape, dtype.stored_as, self.data, strides=strides)
        return HostTensor(bits, dtype.name).values()
