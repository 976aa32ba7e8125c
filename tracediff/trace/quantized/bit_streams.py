"""Codes narrower than a byte, packed from the lowest bit up."""

import math

import numpy as np

from tracediff.trace.dtypes import Array


def unpacked(stream: Array, bits: int, start: int, stop: int) -> Array:
    """Codes `start` to `stop` of a stream of bytes, one in each uint8."""
    if bits == 8:
        return stream[start:stop]
    width, count = _group(bits)
    first, last = start // count, -(-stop // count)
    groups = _in_rows(stream[first * width : last * width], width)
    words = np.zeros(len(groups), _word(width))
    for byte in range(width):
        words |= groups[:, byte].astype(words.dtype) << (8 * byte)
    codes = np.empty((len(groups), count), np.uint8)
    for place in range(count):
        codes[:, place] = (words >> (bits * place)) & ((1 << bits) - 1)
    return codes.reshape(-1)[start - first * count : stop - first * count]


def packed(codes: Array, bits: int) -> Array:
    """The stream of bytes that holds these codes, in C order."""
    flat = np.ascontiguousarray(codes).reshape(-1).view(np.uint8)
    if bits == 8:
        return flat
    width, count = _group(bits)
    groups = _in_rows(flat, count)
    words = np.zeros(len(groups), _word(width))
    for place in range(count):
        words |= (groups[:, place] & ((1 << bits) - 1)).astype(words.dtype) << (bits * place)
    stream = words.view(np.uint8).reshape(len(groups), -1)[:, :width]
    return stream.reshape(-1)[: -(-flat.size * bits // 8)]


def _word(width: int) -> str:
    return "uint8" if width == 1 else "uint64"


def _group(bits: int) -> tuple[int, int]:
    """The fewest whole bytes that hold whole codes, and how many codes that is."""
    common = math.lcm(bits, 8)
    return common // 8, common // bits


def _in_rows(stream: Array, width: int) -> Array:
    missing = -stream.size % width
    return (np.pad(stream, (0, missing)) if missing else stream).reshape(-1, width)
