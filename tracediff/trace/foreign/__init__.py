"""Other people's dumps, opened as traces of named tensors."""

from collections.abc import Callable, Iterable
from pathlib import Path
from zipfile import BadZipFile

from tracediff.errors import TracediffError
from tracediff.trace.foreign import numpy_files, safetensors_files, zarr_stores
from tracediff.trace.foreign.keys import stages_of
from tracediff.trace.foreign.tensor import ForeignTensor, pickle_error
from tracediff.trace.model import Entry, Role, Trace

_PICKLE_SUFFIXES = {".pt", ".pth", ".bin", ".pkl", ".pickle", ".ckpt"}
# Each returns None for a path that is not in its format.
_READERS: tuple[Callable[[Path], Iterable[ForeignTensor] | None], ...] = (
    zarr_stores.read,
    safetensors_files.read,
    numpy_files.read,
)


def read_foreign(path: Path) -> Trace | None:
    if path.is_file() and path.suffix in _PICKLE_SUFFIXES:
        raise pickle_error(path)
    try:
        for read in _READERS:
            if (tensors := read(path)) is not None:
                return _as_trace(path, list(tensors))
    except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
        raise TracediffError(f"cannot read {path}: {error}. Copy or save it again.") from None
    return None


def _as_trace(path: Path, tensors: list[ForeignTensor]) -> Trace:
    checkpoint = any(tensor.file.suffix == ".safetensors" for tensor in tensors)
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
