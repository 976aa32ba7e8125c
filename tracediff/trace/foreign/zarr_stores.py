"""Plain zarr groups and arrays, of format 2 or 3."""

import json
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tracediff.trace.dtypes import Array
from tracediff.trace.foreign.tensor import ForeignTensor, pickle_error, reading, type_name

_MARKERS = ("zarr.json", ".zarray", ".zgroup")


def is_node(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _MARKERS)


def is_array(folder: Path) -> bool:
    """By its own metadata. The library's listing trusts consolidated metadata, even if stale."""
    return any(
        marker != ".zgroup" and about.get("node_type") != "group"
        for marker, about in _metadata(folder).items()
    )


def read(store: Path, folder: Path, name: str) -> ForeignTensor:
    with reading(store, name):
        if any(map(_uses_pickle, _metadata(folder).values())):
            raise pickle_error(store, name)
        array = _open_array(folder)
    dtype = type_name(np.dtype("T") if array.dtype.kind == "O" else array.dtype, store, name)
    return ForeignTensor(store, "zarr", name, dtype, array.shape, partial(_load, array))


def _metadata(folder: Path) -> dict[str, Any]:
    with reading(folder):
        markers = filter(Path.is_file, map(folder.joinpath, _MARKERS))
        return {marker.name: dict(json.loads(marker.read_bytes())) for marker in markers}


def _uses_pickle(metadata: dict[str, Any]) -> bool:
    """An array of any type may name pickle as a codec, and the library would run it."""
    codecs = [metadata.get(key) for key in ("filters", "compressor", "codecs")]
    return "pickle" in json.dumps(codecs).lower()


def _open_array(folder: Path) -> Any:
    import zarr
    from zarr.storage import LocalStore

    with warnings.catch_warnings(action="ignore"):  # About what other libraries may not read.
        return zarr.open_array(LocalStore(folder, read_only=True), mode="r")


def _load(array: Any) -> Array:
    values = np.asarray(array[...])
    return values.astype("S") if values.dtype.kind == "O" else values  # Bytes of any length.
