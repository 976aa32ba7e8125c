"""Turns a quantised tensor, however it is padded and ordered, into the form that traces store."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tracediff.capture.tensors.quantized import Quantized
from tracediff.errors import TracediffError
from tracediff.trace.arrays import raw_bytes
from tracediff.trace.dtypes import Array, HostTensor, dtype_named
from tracediff.trace.quantized import bit_streams, swizzle
from tracediff.trace.quantized.formats import FORMATS, Format
from tracediff.trace.quantized.packing import Packing, Shape

_ONE_IN_A_BYTE = ("float4_e2m1fn", "int2", "uint2", "int4", "uint4")


def pack(given: Quantized, to_host: Callable[[Any], HostTensor]) -> HostTensor:
    form = FORMATS[given.format]
    codes = _codes(to_host(given.codes), form, given)
    shape = _stored_shape(given, codes)
    scales = to_host(given.scales)
    if form.block:
        block, grids = _fixed_blocks(scales, form, given, shape, codes)
    else:
        block, grids = _free_blocks(scales, given, shape, to_host)
    codes = _cropped(codes, shape)
    if given.transposed:
        shape, block, codes = _swapped(shape), _swapped(block), codes.swapaxes(-1, -2)
        grids = [HostTensor(grid.bits.swapaxes(-1, -2), grid.dtype) for grid in grids]
    packing = Packing(form, shape, block, *(grid.dtype for grid in grids))
    stream = bit_streams.packed(codes, form.stored_bits)
    return packing.joined(_global_scale(given, to_host), [grid.bits for grid in grids], stream)


def _codes(tensor: HostTensor, form: Format, given: Quantized) -> Array:
    """One code in each uint8, with any padding still there."""
    bits, is_float = np.atleast_1d(tensor.bits), dtype_named(tensor.dtype).kind == "float"
    if not bits.size or (is_float and (bits.itemsize > 1 or not form.is_float)):
        raise _misfit(given, f"its codes are {bits.size:,} of {tensor.dtype}. Give the raw bytes")
    if tensor.dtype in _ONE_IN_A_BYTE:
        return tensor.values().astype(np.int8).view(np.uint8) if not is_float else bits
    if form.offset == "zero_points":
        return bits.astype(form.element).view(np.uint8)  # Frameworks often keep these in int32.
    stream, row_bits = raw_bytes(bits), bits.shape[-1] * bits.itemsize * 8
    if row_bits % form.bits:
        raise _misfit(given, f"a row of {row_bits} bits is no whole number of codes")
    if given.high_nibble_first:
        stream = (stream << 4) | (stream >> 4)
    codes = bit_streams.unpacked(stream, form.bits, 0, stream.size * 8 // form.bits)
    return codes.reshape(*bits.shape[:-1], -1)


def _stored_shape(given: Quantized, codes: Array) -> Shape:
    shape = codes.shape if given.shape is None else tuple(map(int, given.shape))
    if given.transposed and len(shape) < 2:
        raise _misfit(given, "a vector cannot be transposed")
    shape = _swapped(shape) if given.transposed and given.shape is not None else shape
    rows, length = math.prod(codes.shape[:-1]), codes.shape[-1]
    has_room = bool(shape) and math.prod(shape[:-1]) <= rows and shape[-1] <= length
    if min(shape, default=0) < 1 or not (has_room or codes.size == math.prod(shape)):
        raise _misfit(given, f"codes of shape {list(codes.shape)} do not hold shape={given.shape}")
    return shape


def _cropped(array: Array, shape: Shape) -> Array:
    if array.size != math.prod(shape):
        is_nested = array.ndim == len(shape)
        array = array if is_nested else array.reshape(-1, array.shape[-1])
        sizes = shape if is_nested else (math.prod(shape[:-1]), shape[-1])
        array = array[tuple(map(slice, sizes))]
    return array.reshape(shape)


def _fixed_blocks(
    scales: HostTensor, form: Format, given: Quantized, shape: Shape, codes: Array
) -> tuple[Shape, list[HostTensor]]:
    """A scale that a square tile shares is repeated for each of its rows."""
    assert form.block and form.scale
    is_bytes = scales.bits.itemsize == 1 and dtype_named(scales.dtype).kind != "float"
    bits, dtype = (
        (scales.bits.view(np.uint8), form.scale) if is_bytes else (scales.bits, scales.dtype)
    )
    grid = (*shape[:-1], -(-shape[-1] // form.block))
    padded = shape if codes.size == math.prod(shape) else codes.shape
    rows, columns = math.prod(padded[:-1]), -(-padded[-1] // form.block)
    expected = math.prod(swizzle.padded_shape(rows, columns)) if given.swizzled else rows * columns
    if bits.size == expected:
        bits = swizzle.unswizzled(bits, rows, columns) if given.swizzled else bits
        bits = bits.reshape(*padded[:-1], columns)
    elif not given.swizzled and bits.size == -(-rows // form.block) * columns:
        bits = np.repeat(bits.reshape(-1, columns), form.block, axis=0)
    elif given.swizzled or bits.size != math.prod(grid):
        way_out = "Check shape=" if given.swizzled else "If they are swizzled, add swizzled=True"
        raise _misfit(given, f"it has {bits.size:,} scales, and needs {expected:,}. {way_out}")
    return (*[1] * (len(shape) - 1), form.block), [HostTensor(_cropped(bits, grid), dtype)]


def _free_blocks(
    scales: HostTensor, given: Quantized, shape: Shape, to_host: Callable[[Any], HostTensor]
) -> tuple[Shape, list[HostTensor]]:
    block = _inferred_block(given, scales.bits.shape, shape) if given.block is None else given.block
    if len(block) != len(shape) or min(block) < 1 or given.swizzled:
        raise _misfit(given, f"it needs unswizzled scales, and a block of {len(shape)} sizes")
    grid = tuple(-(-size // step) for size, step in zip(shape, block, strict=True))
    offsets = [value for value in (given.biases, given.zero_points) if value is not None]
    grids = []
    for tensor in (scales, *map(to_host, offsets)):
        if tensor.bits.size not in (1, math.prod(grid)):
            count = f"{tensor.bits.size:,} scales or offsets"
            raise _misfit(given, f"it has {count}, and its blocks need {list(grid)}")
        bits = tensor.bits.reshape(grid if tensor.bits.size > 1 else ())
        grids.append(HostTensor(np.broadcast_to(bits, grid), tensor.dtype))
    return tuple(map(int, block)), grids


def _inferred_block(given: Quantized, grid: Shape, shape: Shape) -> Shape:
    if math.prod(grid) == 1:
        return shape
    if len(grid) == 1 and shape.count(grid[0]) == 1:
        grid = tuple(size if size == grid[0] else 1 for size in shape)
    if len(grid) != len(shape) or any(
        not n or size % n for size, n in zip(shape, grid, strict=True)
    ):
        raise _misfit(
            given,
            f"scales of shape {list(grid)} do not say which of {list(shape)} share one. "
            "Give them an axis for each of the tensor's, as in scales[:, None], or give block=",
        )
    return tuple(size // count for size, count in zip(shape, grid, strict=True))


def _global_scale(given: Quantized, to_host: Callable[[Any], HostTensor]) -> float:
    value = given.global_scale if given.amax is None else given.amax
    values = np.ones(1) if value is None else to_host(value).values()
    if values.size != 1:
        raise _misfit(given, f"its global scale has {values.size:,} elements. Give one")
    return float(values.item()) / (1 if given.amax is None else given.amax_divisor)


def _swapped(shape: Shape) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2])


def _misfit(given: Quantized, problem: str) -> TracediffError:
    return TracediffError(f"cannot read a tensor as {given.format}: {problem}.")
