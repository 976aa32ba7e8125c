"""`.safetensors` files, whole or in shards."""

import json
from collections.abc import Iterator, Set
from functools import partial
from pathlib import Path

import numpy as np

from tracediff.text import listed
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.foreign.tensor import ForeignTensor, reading
from tracediff.trace.mapped import map_array

INDEX_SUFFIX = ".safetensors.index.json"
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


def read_indexed(index: Path) -> list[ForeignTensor]:
    shards = sorted(set(_homes(index).values()))
    if any(Path(shard).name != shard for shard in shards):
        raise ValueError(f"{index.name} names a shard outside its folder")
    tensors = [tensor for shard in shards for tensor in read(index.with_name(shard))]
    check_index(index, {tensor.name for tensor in tensors})
    return tensors


def check_index(index: Path, found: Set[str]) -> None:
    if lost := _homes(index).keys() - found:
        raise ValueError(f"no shard holds {listed(sorted(lost))}, which {index.name} lists")


def _homes(index: Path) -> dict[str, str]:
    homes = json.loads(index.read_bytes()).get("weight_map")
    if not isinstance(homes, dict):
        raise ValueError(f"{index.name} has no weight_map")
    return homes


def read(path: Path) -> Iterator[ForeignTensor]:
    from safetensors import safe_open

    # The library checks the header against the file, but cannot hand bfloat16 to NumPy.
    with reading(path), path.open("rb") as file, safe_open(path, framework="numpy"):
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    for name, about in header.items():
        start, end = about["data_offsets"]
        dtype = dtype_named(_DTYPES.get(about["dtype"], about["dtype"]))
        shape = tuple(about["shape"]) if dtype.stored_as else (end - start,)
        stored = np.dtype(dtype.stored_as or "uint8")
        load = partial(map_array, path, stored, shape, 8 + length + start)
        yield ForeignTensor(path, "safetensors", name, dtype.name, shape, load, in_checkpoint=True)
