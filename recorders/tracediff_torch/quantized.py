"""Recognises the quantised tensors of torch and of torchao, without importing torchao."""

from typing import Any

import torch

from tracediff.recorder import Quantized

_MX_FORMATS = {"float4_e2m1fn_x2": "mxfp4", "float8_e4m3fn": "mxfp8", "float8_e5m2": "mxfp8_e5m2"}
_SCALED_FORMATS = {
    "float8_e4m3fn": "fp8",
    "float8_e5m2": "fp8_e5m2",
    **{f"int{bits}": f"qint{bits}" for bits in range(2, 9)},
}
_PLAIN_LAYOUTS = ("Int8Tensor", "Float8Tensor", "IntxUnpackedToInt8Tensor")


def as_quantized(tensor: Any) -> Quantized | None:
    if tensor.is_quantized:
        return _native(tensor)
    if not is_torchao(tensor):
        return None
    kind = type(tensor).__name__
    if kind in ("NVFP4Tensor", "MXTensor"):
        return _microscaled(tensor)
    name = _SCALED_FORMATS.get(_name(getattr(tensor, "target_dtype", None) or _codes_type(tensor)))
    if kind not in _PLAIN_LAYOUTS or name is None:
        return None
    zero_points = getattr(tensor, "zero_point", None)
    return Quantized(
        name, tensor.qdata, tensor.scale, zero_points=zero_points, block=tensor.block_size
    )


def is_torchao(tensor: Any) -> bool:
    return type(tensor).__module__.startswith("torchao.")


def _microscaled(tensor: Any) -> Quantized | None:
    name = _MX_FORMATS.get(_name(tensor.elem_dtype)) if hasattr(tensor, "elem_dtype") else "nvfp4"
    codes, scales = tensor.qdata, tensor.scale
    global_scale = getattr(tensor, "per_tensor_scale", None)
    has_several = global_scale is not None and global_scale.numel() > 1
    if name is None or has_several or tensor.block_size != (16 if name == "nvfp4" else 32):
        return None
    # A transposed tensor keeps its bytes, and swaps their strides.
    transposed = codes.ndim > 1 and codes.stride(-2) < codes.stride(-1)
    return Quantized(
        name,
        codes.mT if transposed else codes,
        scales.mT if transposed else scales,
        global_scale=global_scale,
        swizzled=tensor.is_swizzled_scales,
        transposed=transposed,
    )


def _native(tensor: Any) -> Quantized | None:
    name, codes = _name(tensor.dtype), tensor.int_repr()
    if name not in ("qint8", "quint8") or not (tensor.ndim and tensor.numel()):
        return None
    if tensor.qscheme() == torch.per_tensor_affine:
        return Quantized(name, codes, tensor.q_scale(), zero_points=tensor.q_zero_point())
    axis = tensor.q_per_channel_axis()
    block = [1 if number == axis else size for number, size in enumerate(tensor.shape)]
    zero_points = tensor.q_per_channel_zero_points()
    return Quantized(
        name, codes, tensor.q_per_channel_scales(), zero_points=zero_points, block=block
    )


def _codes_type(tensor: Any) -> Any:
    return getattr(getattr(tensor, "qdata", None), "dtype", None)


def _name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
