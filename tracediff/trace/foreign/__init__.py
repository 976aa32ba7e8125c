"""Other people's dumps, opened as traces of named tensors."""

from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from tracediff.errors import TracediffError
from tracediff.trace.foreign import numpy_files, safetensors_files, zarr_stores
from tracediff.trace.foreign.keys import stages_of
from tracediff.trace.foreign.tensor import ForeignTensor, pickle_error, reading
from tracediff.trace.model import Entry, Role, Trace

FILE_SUFFIXES = {".npy", ".npz", ".safetensors"}
PICKLE_SUFFIXES = {".pt", ".pth", ".bin", ".pkl", ".pickle", ".ckpt"}
# Each returns None for a path that is not in its format.
_READERS: tuple[Callable[[Path], Iterable[ForeignTensor] | None], ...] = (
    zarr_stores.read,
    safetensors_files.read,
    numpy_files.read,
)


def read_foreign(path: Path) -> Trace | None:
    with reading(path):
        for read in _READERS:
            # Absolute, because tensors are read later, maybe from another working directory.
            if (tensors := read(path.absolute())) is not None:
                return _as_trace(path, list(tensors))
        for file in sorted(path.iterdir()) if path.is_dir() else [path]:
            if file.is_file() and file.suffix.lower() in PICKLE_SUFFIXES:
                raise pickle_error(file)
    return None


def _as_trace(path: Path, tensors: list[ForeignTensor]) -> Trace:
    _refuse_namesakes(tensors)
    checkpoint = any(tensor.file.suffix.lower() == ".safetensors" for tensor in tensors)
    stages = stages_of([tensor.name for tensor in tensors], checkpoint=checkpoint)
    entries = [
        Entry(
            id=number,
            name=tensor.name,
            path=tensor.name,
            stage=stages[number],
            step=0,
            dtype=tensor.dtype,
            shape=tensor.shape,
            role=Role.NAMED,
            data=tensor,
        )
        for number, tensor in enumerate(tensors)
    ]
    return Trace(path=str(path), complete=True, entries=entries)


def _refuse_namesakes(tensors: list[ForeignTensor]) -> None:
    for name, count in Counter(tensor.name for tensor in tensors).items():
        if count > 1:
            first, second, *_ = (tensor.file for tensor in tensors if tensor.name == name)
            if first == second:
                raise TracediffError(f"{name!r} is in {first} twice. Save each key once.")
            raise TracediffError(
                f"{name!r} is in both {first} and {second}, so they are not parts of one dump. "
                "Name one file."
            )
