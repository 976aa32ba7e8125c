"""`.npy` files, folders of them, and `.npz` archives."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy

from tracediff.errors import TracediffError
from tracediff.trace.dtypes import Array, HostTensor
from tracediff.trace.foreign.tensor import ForeignTensor, pickle_error
from tracediff.trace.mapped import map_array

# Two single files pair whatever they are called.
_ONLY_ARRAY = "array"


def read(path: Path) -> Iterable[ForeignTensor] | None:
    if path.is_dir():
        files = sorted(file for file in path.rglob("*.npy") if not file.name.startswith("._"))
        names = (file.relative_to(path).with_suffix("").as_posix() for file in files)
        return list(map(_from_npy, files, names)) or None
    if path.suffix == ".npy":
        return [_from_npy(path, _ONLY_ARRAY)]
    return _from_npz(path) if path.suffix == ".npz" else None


def _from_npy(path: Path, name: str) -> ForeignTensor:
    with path.open("rb") as file:
        shape, fortran, dtype = _header(file, path, name)
        offset = file.tell()

    def load() -> Array:
        return map_array(path, dtype, shape, offset, "F" if fortran else "C")

    return ForeignTensor(path, name, dtype.name, shape, load)


def _from_npz(path: Path) -> Iterator[ForeignTensor]:
    with ZipFile(path) as archive:
        for member in archive.namelist():
            name = member.removesuffix(".npy")
            if member.endswith(".pkl"):
                raise pickle_error(path)
            with archive.open(member) as file:
                shape, _, dtype = _header(file, path, name)
            if dtype.kind not in "SU":  # Text is a dump's own description, not a tensor.
                yield ForeignTensor(path, name, dtype.name, shape, partial(_member, path, member))


def _member(path: Path, member: str) -> Array:
    with ZipFile(path) as archive, archive.open(member) as file:
        return HostTensor.of(npy.read_array(file, allow_pickle=False)).bits


def _header(file: IO[bytes], path: Path, name: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
    shape, fortran, dtype = read_header(file)
    if dtype.hasobject:
        raise pickle_error(path, name)
    if dtype.kind == "V":
        raise TracediffError(
            f"{name!r} in {path} has the type V{dtype.itemsize}: NumPy saved its bytes and lost "
            "their meaning, as it does for bfloat16 and float8. Save it as safetensors, or "
            "convert it with `.astype(np.float32)` before saving."
        )
    return shape, fortran, dtype
