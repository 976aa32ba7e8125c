"""Carries values between ONNX Runtime and NumPy, which lacks some of its types."""

import ctypes
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper

NUMPY_LACKS = ("bfloat16", "float8", "int4", "float4")
"""What the names of those types contain."""


def on_host(value: Any) -> Any:
    """A tensor as an array. A sequence or a map stays as it is."""
    if not isinstance(value, ort.OrtValue):
        return value
    if not value.is_tensor():
        return None
    dtype = helper.tensor_dtype_to_np_dtype(value.element_type())
    if not _is_lacking(dtype):
        return value.numpy()
    count = int(np.prod(value.shape()))
    if value.device_name() != "cpu" or value.tensor_size_in_bytes() != count * dtype.itemsize:
        return None
    raw = ctypes.string_at(value.data_ptr(), count * dtype.itemsize) if count else b""
    return np.frombuffer(raw, dtype).reshape(value.shape())


def dtype_of(declared: str) -> np.dtype[Any]:
    """Of a type as a session spells it, such as `tensor(float)`."""
    element = declared.removeprefix("tensor(").removesuffix(")").upper()
    dtype: np.dtype[Any] = helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(element))
    return dtype


def as_declared(feed: Any, declared: str) -> Any:
    """A session takes nested lists for a tensor too."""
    is_listed = isinstance(feed, list) and declared.startswith("tensor(")
    return np.array(feed, dtype_of(declared)) if is_listed else feed


def as_ort_value(value: Any) -> Any:
    """It shares the memory of an array that is in C order."""
    if isinstance(value, ort.OrtValue):
        return value
    array = np.asarray(value, order="C")
    if not _is_lacking(array.dtype):
        return ort.OrtValue.ortvalue_from_numpy(array)
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(
        array.view(f"u{array.itemsize}"), element
    )


def as_feed(value: Any) -> Any:
    is_lacking = isinstance(value, np.ndarray) and _is_lacking(value.dtype)
    return as_ort_value(value) if is_lacking else value


def is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and "float" in value.dtype.name


def _is_lacking(dtype: np.dtype[Any]) -> bool:
    return any(word in dtype.name for word in NUMPY_LACKS)
