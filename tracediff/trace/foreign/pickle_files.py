"""Pickles. Those of `torch.save` go to PyTorch's restricted loader, and no other is ever loaded."""

import pickletools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import IO
from zipfile import ZipFile, is_zipfile

from tracediff.errors import TracediffError, install_command
from tracediff.trace.dtypes import Array, HostTensor
from tracediff.trace.foreign.tensor import ONLY_ARRAY, ForeignTensor, pickle_error

PICKLE_MAGIC = b"\x80"
_OLD_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_LOADER = "tracediff_torch.saved_files:load"
_ARRAY_MAKERS = re.compile(r"_reconstruct(_array)?$|_frombuffer|_from_bytes|_rebuild_|ndarray")
_SHORTEST_LIST, _SHORTEST_BYTES = 8, 64
"""Fewer numbers in a row than these, or fewer bytes, are taken for a setting."""


class NoTensorsError(TracediffError):
    """A pickle holds only settings, and so is no tensor file."""


@dataclass(frozen=True)
class SavedFile:
    """What the loader found in a file, by dotted key."""

    tensors: Mapping[str, HostTensor]
    tied: Mapping[str, str]
    """For a key whose tensor shares its memory with an earlier one's, that key."""
    is_state_dict: bool


def read(path: Path) -> Iterator[ForeignTensor]:
    with path.open("rb") as file:
        head = file.read(32)
        is_torch = _OLD_TORCH_MAGIC in head
        if head.startswith(PICKLE_MAGIC):
            file.seek(0)
            has_tensors = _may_hold_tensors(file)
        elif (member := _pickle_in_zip(path)) is not None:
            with ZipFile(file) as archive, archive.open(member) as pickled:
                is_torch, has_tensors = True, _may_hold_tensors(pickled)
        else:
            raise ValueError("it is no whole file of torch.save's, and no other pickle")
    if not has_tensors:
        raise NoTensorsError(f"{path} holds no tensor. Name the file that does, or its folder.")
    if not is_torch:
        raise pickle_error(path)
    saved = _loaded(path, modified := path.stat().st_mtime_ns)
    for key, tensor in saved.tensors.items():
        about = path, "torch", key or ONLY_ARRAY, tensor.dtype, tensor.bits.shape
        load = partial(_bits, path, modified, key)
        yield ForeignTensor(*about, load, None, saved.is_state_dict, saved.tied.get(key))


def _pickle_in_zip(path: Path) -> str | None:
    if not is_zipfile(path):
        return None
    with ZipFile(path) as archive:
        return next((name for name in archive.namelist() if name.endswith("/data.pkl")), None)


def _may_hold_tensors(file: IO[bytes]) -> bool:
    """From the pickle's instructions, which are read and not run."""
    numbers = 0
    try:
        for position, (instruction, given) in enumerate(_instructions(file)):
            numbers = numbers + 1 if "INT" in instruction or "FLOAT" in instruction else 0
            if (
                (position == 0 and instruction == "EMPTY_LIST")  # Settings have names.
                or numbers >= _SHORTEST_LIST
                or (isinstance(given, str) and _ARRAY_MAKERS.search(given))
                or (isinstance(given, bytes | bytearray) and len(given) >= _SHORTEST_BYTES)
            ):
                return True
    except ValueError:
        return True
    return False


def _instructions(file: IO[bytes]) -> Iterator[tuple[str, object]]:
    """Of each pickle in the file, as an old torch.save writes several."""
    while file.peek(1):  # type: ignore[attr-defined]
        for instruction, given, _ in pickletools.genops(file):
            if instruction.name not in ("PROTO", "FRAME"):
                yield instruction.name, given


@lru_cache(maxsize=8)
def _loaded(path: Path, _modified: int) -> SavedFile:
    try:
        load: Callable[[Path], SavedFile] = resolve_name(_LOADER)
    except ImportError:
        raise TracediffError(
            f"{path} was written by torch.save, and reading it needs PyTorch 2.6 or later. "
            f"Run: {install_command('torch')}"
        ) from None
    return load(path)


def _bits(path: Path, modified: int, key: str) -> Array:
    return _loaded(path, modified).tensors[key].bits
