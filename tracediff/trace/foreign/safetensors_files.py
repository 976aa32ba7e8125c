"""`.safetensors` files, whole or in shards."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from tracediff.text import listed
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.foreign.tensor import ForeignTensor, reading
from tracediff.trace.mapped import map_array

_INDEX_SUFFIX = ".safetensors.index.json"
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)\.safetensors")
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
    if path.is_dir():
        if indexes := _visible(path, f"*{_INDEX_SUFFIX}"):
            return [tensor for index in indexes for tensor in _indexed(index)]
        files = _visible(path, "*.safetensors")
        _check_no_shard_is_lost(files)
        return [tensor for file in files for tensor in _tensors_in(file)] if files else None
    if path.name.endswith(_INDEX_SUFFIX):
        return _indexed(path)
    return _tensors_in(path) if path.suffix.lower() == ".safetensors" else None


def _visible(folder: Path, pattern: str) -> list[Path]:
    # macOS leaves a `._` twin of each file on disks that are not its own.
    return sorted(file for file in folder.glob(pattern) if not file.name.startswith("._"))


def _indexed(index: Path) -> list[ForeignTensor]:
    homes = json.loads(index.read_bytes()).get("weight_map")
    if not isinstance(homes, dict):
        raise ValueError(f"{index.name} has no weight_map")
    shards = sorted(set(homes.values()))
    if any(Path(shard).name != shard for shard in shards):
        raise ValueError(f"{index.name} names a shard outside its folder")
    tensors = [tensor for shard in shards for tensor in _tensors_in(index.with_name(shard))]
    if lost := homes.keys() - {tensor.name for tensor in tensors}:
        raise ValueError(f"no shard holds {listed(sorted(lost))}, which {index.name} lists")
    return tensors


def _check_no_shard_is_lost(files: list[Path]) -> None:
    """With no index, names such as `model-00002-of-00003` still say how many there are."""
    shards = [match for file in files if (match := _SHARD.fullmatch(file.name))]
    for shard in shards:
        present = sum(other.groups() == shard.groups() for other in shards)
        if present < int(shard[2]):
            raise ValueError(f"it holds {present} of its {int(shard[2])} shards")


def _tensors_in(path: Path) -> Iterator[ForeignTensor]:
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
        yield ForeignTensor(path, name, dtype.name, shape, load)
