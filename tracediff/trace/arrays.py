"""Zarr v3 arrays of one uncompressed chunk, written and read as plain files.

Going round the zarr library is 25 times faster for small tensors, and lets a machine record
without having it installed.
"""

import json
import math
import re
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_128, xxh3_128_hexdigest

from tracediff.errors import DamagedTraceError, TracediffError
from tracediff.trace.dtypes import OPAQUE_ITEM_SIZES, Array, dtype_named
from tracediff.trace.mapped import map_array

METADATA = "zarr.json"
CHUNK_KEY = re.compile(r"[A-Za-z0-9_-]+/c(\.0)*")
_READ_SIZE = 1 << 20


def raw_bytes(bits: Array) -> Array:
    """The bytes of an array in C order, copied only if it is strided."""
    return np.ascontiguousarray(bits).reshape(-1).view(np.uint8)


def checksum(raw: Array) -> str:
    return xxh3_128_hexdigest(raw.data)


def folder_name(rank: int, number: int, name: str) -> str:
    """A name that is safe on every file system, whatever the tensor is called."""
    slug = re.sub(r"[^A-Za-z0-9]+", "_", name)[-48:].strip("_").lower()
    return f"{rank}-{number:06d}-{slug}".rstrip("-")


def write_group(folder: Path, attributes: Mapping[str, Any]) -> None:
    metadata = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    (folder / METADATA).write_text(json.dumps(metadata))


def recorded_format(folder: Path) -> int | None:
    """The format version in a trace's group. None for a folder that tracediff did not write."""
    path = folder / METADATA
    try:
        metadata = json.loads(path.read_bytes()) if path.is_file() else {}
        return int(metadata["attributes"]["tracediff"]["format"])
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return None


def write_array(folder: Path, bits: Array, attributes: Mapping[str, Any]) -> str:
    """Write an array into an existing folder, and return its chunk's key within the group."""
    chunk = "c" + ".0" * bits.ndim
    if bits.size:
        (folder / chunk).write_bytes(raw_bytes(bits).data)
    metadata = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": bits.shape,
        "data_type": bits.dtype.name,
        "chunk_grid": {
            "name": "regular",
            "configuration": {"chunk_shape": [max(size, 1) for size in bits.shape]},
        },
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": {"b": False, "c": [0, 0]}.get(bits.dtype.kind, 0),
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
        "attributes": attributes,
    }
    (folder / METADATA).write_text(json.dumps(metadata))
    return f"{folder.name}/{chunk}"


@dataclass(frozen=True, slots=True)
class Chunk:
    """An entry's bits in a trace's folder."""

    trace: Path
    key: str
    name: str
    dtype: str
    shape: tuple[int, ...]
    checksum: str

    def bits(self) -> Array:
        path = self.trace / self.key
        try:
            return map_array(path, self._stored_type(path), self.shape)
        except OSError as error:
            raise self._unreadable(error) from None

    def verify(self) -> None:
        path, digest = self.trace / self.key, xxh3_128()
        try:
            self._stored_type(path)
            if math.prod(self.shape):
                with path.open("rb", buffering=0) as file:
                    while block := file.read(_READ_SIZE):
                        digest.update(block)
        except OSError as error:
            raise self._unreadable(error) from None
        if digest.hexdigest() != self.checksum:
            raise self._damage("fails its checksum")

    def _stored_type(self, path: Path) -> np.dtype[Any]:
        """The type of the bits, once the file is known to be the right size for them."""
        count = math.prod(self.shape)
        stored_as = dtype_named(self.dtype).stored_as
        if not count:
            return np.dtype(stored_as or "u1")
        status = path.lstat()
        if not stat.S_ISREG(status.st_mode) or path.parent.is_symlink():
            raise self._damage("is a link or a device, not a plain file")
        types = [stored_as] if stored_as else [f"u{size}" for size in OPAQUE_ITEM_SIZES]
        for stored in map(np.dtype, types):
            if stored.itemsize * count == status.st_size:
                return stored
        raise self._damage(f"has {status.st_size:,} bytes, which does not fit shape {self.shape}")

    def _unreadable(self, error: OSError) -> TracediffError:
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return self._damage("is missing")
        return TracediffError(
            f"cannot read {self.name!r} from {self.trace / self.key}: {error.strerror}."
        )

    def _damage(self, problem: str) -> DamagedTraceError:
        return DamagedTraceError(self.trace, f"the data of {self.name!r} ({self.key}) {problem}")
