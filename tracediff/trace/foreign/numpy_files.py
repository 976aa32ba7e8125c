"""`.npy` files and `.npz` archives."""

import math
import struct
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any
from zipfile import ZIP_STORED, ZipFile, ZipInfo

import numpy as np
from numpy.lib import format as npy

from tracediff.trace.dtypes import Array
from tracediff.trace.foreign.pickle_files import PICKLE_MAGIC
from tracediff.trace.foreign.tensor import (
    ONLY_ARRAY,
    ForeignTensor,
    lost_type_error,
    pickle_error,
    reading,
    type_name,
)
from tracediff.trace.mapped import map_array
from tracediff.trace.stores.zipped import has_broken_directory

_ZIP_MEMBER_HEADER = struct.Struct("<26xHH")
_READ_SIZE = 1 << 20


@dataclass(frozen=True)
class _Header:
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    length: int

    def mapped(self, path: Path, start: int = 0) -> Array:
        order: Any = "F" if self.fortran else "C"
        return map_array(path, self.dtype, self.shape, start + self.length, order)


def read_npy(path: Path) -> Iterator[ForeignTensor]:
    with path.open("rb") as file:
        header = _header(file, path.stat().st_size, path, "")
    dtype = type_name(header.dtype, path, "")
    yield ForeignTensor(
        path, "numpy", ONLY_ARRAY, dtype, header.shape, partial(header.mapped, path)
    )


class _Npz(ZipFile):
    """An open archive that can be sent to another process."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self.filename, Path(str(self.filename)).stat().st_mtime_ns)


@lru_cache(maxsize=8)
def _reopened(path: str, _modified: int) -> _Npz:
    return _Npz(path)


def read_npz(path: Path) -> Iterator[ForeignTensor]:
    # Open for as long as its tensors live: opening it again would read its whole directory again.
    archive = _Npz(path)
    if any(member.endswith(".pkl") for member in archive.namelist()):
        raise pickle_error(path)
    if has_broken_directory(archive.infolist()):
        raise ValueError("its list of members is damaged")
    for member in archive.infolist():
        name = member.filename.removesuffix(".npy")
        with reading(path, name), archive.open(member) as file:
            is_array = member.filename.endswith(".npy") and "__MACOSX/" not in member.filename
            header = _header(file, member.file_size, path, name) if is_array else None
        if header is None:
            continue
        about = path, "numpy", name, type_name(header.dtype, path, name), header.shape
        if member.compress_type == ZIP_STORED:
            load = partial(_stored, path, member, header)
            yield ForeignTensor(*about, load, partial(_check_crc, archive, member))
        else:
            yield ForeignTensor(*about, partial(_inflated, archive, member))


def _stored(path: Path, member: ZipInfo, header: _Header) -> Array:
    with path.open("rb") as file:
        file.seek(member.header_offset)
        names_length = sum(_ZIP_MEMBER_HEADER.unpack(file.read(_ZIP_MEMBER_HEADER.size)))
        return header.mapped(path, file.tell() + names_length)


def _check_crc(archive: ZipFile, member: ZipInfo) -> None:
    with archive.open(member) as file:
        while file.read(_READ_SIZE):  # The library tests the checksum at the member's end.
            pass


def _inflated(archive: ZipFile, member: ZipInfo) -> Array:
    with archive.open(member) as file:
        return npy.read_array(file, allow_pickle=False)


def _header(file: IO[bytes], size: int, path: Path, name: str) -> _Header:
    """The header of a file of `size` bytes."""
    if file.read(1) == PICKLE_MAGIC:
        raise pickle_error(path, name)
    file.seek(0)
    first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
    try:
        with warnings.catch_warnings(action="ignore"):  # About headers that Python 2 wrote.
            header = _Header(*read_header(file), file.tell())
    except ValueError as error:
        if "'<f1'" in str(error):  # NumPy writes this for float8_e5m2, and cannot read it.
            raise lost_type_error(path, name, "f1") from None
        raise
    type_name(header.dtype, path, name)  # First, since the size of a pickle fits no shape.
    needed = header.length + math.prod(header.shape) * header.dtype.itemsize
    if size != needed or min(header.shape, default=0) < 0:
        raise ValueError(f"it has {size:,} bytes, which does not fit shape {header.shape}")
    return header
