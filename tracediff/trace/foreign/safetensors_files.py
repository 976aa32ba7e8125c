"""`.safetensors` files, whole or in shards."""

import json
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from tracediff.errors import TracediffError
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.foreign.tensor import ForeignTensor
from tracediff.trace.mapped import map_array

_INDEX_SUFFIX = ".safetensors.index.json"
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def read(path: Path) -> Iterable[ForeignTensor] | None:
    files = _files(path)
    if not files:
        return None
    tensors: dict[str, ForeignTensor] = {}
    for file in files:
        for tensor in _tensors_in(file):
            if (other := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise TracediffError(
                    f"{tensor.name!r} is in both {other.file} and {file}, so they are not shards "
                    "of one checkpoint. Name one file."
                )
    return tensors.values()


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        indexes = sorted(path.glob(f"*{_INDEX_SUFFIX}"))
        if indexes:
            return [shard for index in indexes for shard in _files(index)]
        return sorted(f for f in path.glob("*.safetensors") if not f.name.startswith("._"))
    if path.name.endswith(_INDEX_SUFFIX):
        shards = set(json.loads(path.read_bytes())["weight_map"].values())
        return [path.with_name(shard) for shard in sorted(shards)]
    return [path] if path.suffix == ".safetensors" else []


def _tensors_in(path: Path) -> Iterator[ForeignTensor]:
    from safetensors import SafetensorError, safe_open

    # The library checks the header against the file, but cannot hand bfloat16 to NumPy.
    try:
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except SafetensorError as error:
        raise ValueError(f"{path.name}: {error}") from None
    header.pop("__metadata__", None)
    for name, about in header.items():
        start, end = about["data_offsets"]
        dtype = dtype_named(_DTYPES.get(about["dtype"], about["dtype"]))
        shape = tuple(about["shape"]) if dtype.stored_as else (end - start,)
        stored = np.dtype(dtype.stored_as or "uint8")
        load = partial(map_array, path, stored, shape, 8 + length + start)
        yield ForeignTensor(path, name, dtype.name, shape, load)
