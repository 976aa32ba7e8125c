"""Zarr v3 arrays of one uncompressed chunk, written and read as plain files.

Going round the zarr library is 25 times faster for small tensors, and lets a machine record
without having it installed.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from tracediff.trace.dtypes import Array
from tracediff.trace.journal import FORMAT_VERSION, INDEX_FOLDER
from tracediff.trace.stores.store import METADATA

ARRAY_FOLDER = re.compile(r"\d+-\d{6,}(-[a-z0-9_]+)?")
CHUNK_KEY = re.compile(r"[A-Za-z0-9_-]+/c(\.0)*")
METADATA_START = (
    b'{"zarr_format": 3, "node_type": "group", "attributes": {"tracediff": ',
    b'{"zarr_format": 3, "node_type": "array", "shape": ',
)
"""How the metadata written here begins. The zarr library lays its own out in another way."""


def raw_bytes(bits: Array) -> Array:
    """The bytes of an array in C order, copied only if it is strided."""
    return np.ascontiguousarray(bits).reshape(-1).view(np.uint8)


def checksum(raw: Array) -> str:
    return xxh3_128_hexdigest(raw.data)


def folder_name(rank: int, number: int, name: str) -> str:
    """A name that is safe on every file system, whatever the tensor is called."""
    slug = re.sub(r"[^A-Za-z0-9]+", "_", name)[-48:].strip("_").lower()
    return f"{rank}-{number:06d}-{slug}".rstrip("-")


def chunk_key(folder: str, axes: int) -> str:
    return f"{folder}/c{'.0' * axes}"


def group_files() -> dict[str, bytes]:
    """What makes a trace a zarr group, by key."""
    attributes = {"tracediff": {"format": FORMAT_VERSION}}
    group = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    # Zarr warns about strange files in a group, but not about those inside an array.
    return {
        METADATA: json.dumps(group).encode(),
        chunk_key(INDEX_FOLDER, 0): bytes([FORMAT_VERSION]),
        f"{INDEX_FOLDER}/{METADATA}": array_metadata((), np.dtype("uint8"), {}),
    }


def write_array(folder: Path, bits: Array, attributes: Mapping[str, Any]) -> str:
    """Write an array into an existing folder, and return its chunk's key within the group."""
    key = chunk_key(folder.name, bits.ndim)
    if bits.size:
        (folder.parent / key).write_bytes(raw_bytes(bits).data)
    (folder / METADATA).write_bytes(array_metadata(bits.shape, bits.dtype, attributes))
    return key


def array_metadata(
    shape: tuple[int, ...], stored: np.dtype[Any], attributes: Mapping[str, Any]
) -> bytes:
    metadata = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": stored.name,
        "chunk_grid": {
            "name": "regular",
            "configuration": {"chunk_shape": [max(size, 1) for size in shape]},
        },
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": {"b": False, "c": [0, 0]}.get(stored.kind, 0),
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
        "attributes": attributes,
    }
    return json.dumps(metadata).encode()
