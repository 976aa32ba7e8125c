"""The order in which NVIDIA's matrix units read block scales: in tiles of 128 rows by 4."""

import numpy as np

from tracediff.trace.dtypes import Array

_ROWS, _COLUMNS, _STRIP = 128, 4, 32


def padded_shape(rows: int, columns: int) -> tuple[int, int]:
    return rows + -rows % _ROWS, columns + -columns % _COLUMNS


def swizzled(scales: Array) -> Array:
    """A matrix of scales, padded with zeros and flat."""
    rows, columns = padded_shape(*scales.shape)
    padded = np.zeros((rows, columns), scales.dtype)
    padded[: scales.shape[0], : scales.shape[1]] = scales
    tiles = padded.reshape(-1, _ROWS // _STRIP, _STRIP, columns // _COLUMNS, _COLUMNS)
    return tiles.transpose(0, 3, 2, 1, 4).reshape(-1)


def unswizzled(flat: Array, rows: int, columns: int) -> Array:
    """Raises ValueError unless there are as many scales as the padded matrix has."""
    padded = padded_shape(rows, columns)
    shape = padded[0] // _ROWS, padded[1] // _COLUMNS, _STRIP, _ROWS // _STRIP, _COLUMNS
    return flat.reshape(shape).transpose(0, 3, 2, 1, 4).reshape(padded)[:rows, :columns]
