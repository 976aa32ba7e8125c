"""Plain zarr groups and arrays, of format 2 or 3."""

import json
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tracediff.trace.dtypes import Array
from tracediff.trace.foreign.tensor import ForeignTensor, is_tensor, pickle_error, reading

_ONLY_ARRAY = "array"
_MARKERS = ("zarr.json", ".zarray", ".zgroup")


def read(path: Path) -> Iterable[ForeignTensor] | None:
    return _tensors_under(path, path) if _markers(path) else None


def _markers(folder: Path) -> list[Path]:
    return [folder / name for name in _MARKERS if (folder / name).is_file()]


def _tensors_under(store: Path, folder: Path) -> Iterator[ForeignTensor]:
    # Not the library's listing, which trusts stale consolidated metadata and so can omit arrays.
    name = _ONLY_ARRAY if folder == store else folder.relative_to(store).as_posix()
    with reading(store, "" if folder == store else name):
        documents = {marker.name: json.loads(marker.read_bytes()) for marker in _markers(folder)}
        if any(map(_uses_pickle, documents.values())):
            raise pickle_error(store, name)
        is_group = all(
            marker == ".zgroup" or about.get("node_type") == "group"
            for marker, about in documents.items()
        )
        array = None if is_group else _open_array(folder)
    if array is None:
        for child in sorted(filter(Path.is_dir, folder.iterdir())):
            if not (child.is_symlink() and folder.resolve().is_relative_to(child.resolve())):
                yield from _tensors_under(store, child)
    elif array.dtype.kind != "O" and is_tensor(array.dtype, store, name):
        yield ForeignTensor(store, name, array.dtype.name, array.shape, partial(_load, array))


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
    return np.asarray(array[...])
