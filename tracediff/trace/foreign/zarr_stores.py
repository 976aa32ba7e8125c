"""Plain zarr groups and arrays, of format 2 or 3."""

import warnings
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tracediff.trace.dtypes import Array, HostTensor
from tracediff.trace.foreign.tensor import ForeignTensor


def read(path: Path) -> Iterable[ForeignTensor] | None:
    if not any((path / marker).is_file() for marker in ("zarr.json", ".zgroup", ".zarray")):
        return None
    import zarr

    node = zarr.open(path, mode="r")
    with warnings.catch_warnings(action="ignore"):  # About stray files, which are not tensors.
        members = (
            node.members(max_depth=None) if isinstance(node, zarr.Group) else [("array", node)]
        )
    return [
        ForeignTensor(path, name, array.dtype.name, array.shape, partial(_load, array))
        for name, array in sorted(members, key=lambda member: member[0])
        if isinstance(array, zarr.Array) and array.dtype.kind not in "OSUT"
    ]


def _load(array: Any) -> Array:
    return HostTensor.of(np.asarray(array[...])).bits
