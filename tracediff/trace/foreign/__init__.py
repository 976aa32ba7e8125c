"""Other people's dumps, opened as traces of named tensors."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tracediff.grouping import grouped
from tracediff.trace.foreign.files import tensors_in
from tracediff.trace.foreign.folders import read_folder
from tracediff.trace.foreign.keys import stages_of
from tracediff.trace.foreign.tensor import ForeignTensor, reading
from tracediff.trace.model import Entry, Role, Trace, UnreadFile
from tracediff.trace.stages import Stage

_INDEX = "tracediff.index"
"""What `tracediff.h` writes: a line for each file in its turn, with a tab and its source line."""


def read_foreign(path: Path) -> Trace | None:
    """None if there is no tensor file at the path."""
    # Absolute, because tensors are read later, maybe from another working directory.
    with reading(path):
        if (path / _INDEX).is_file():
            return _as_indexed(path)
        if path.is_dir():
            return (found := read_folder(path.absolute())) and _as_trace(path, *found)
        tensors = tensors_in(path.absolute())
    return None if tensors is None else _as_trace(path, tensors, ())


def _as_indexed(folder: Path) -> Trace:
    """Only the files that the index lists, since an earlier run may have left others."""
    rows = (
        line.partition("\t")
        for line in (folder / _INDEX).read_text("utf-8", "replace").splitlines()
    )
    lines = {folder.absolute() / name: line for name, _, line in rows if name}
    tensors = [replace(x, name=file.stem) for file in lines for x in tensors_in(file) or ()]
    places = {tensor.name: lines[tensor.file] for tensor in tensors}
    return replace(_as_trace(folder, tensors, ()), dumped_at=places)


def _as_trace(path: Path, tensors: Sequence[ForeignTensor], unread: Sequence[UnreadFile]) -> Trace:
    ids = {tensor.name: number for number, tensor in enumerate(tensors)}
    stages: dict[str, Stage] = {}
    for form, alike in grouped(tensors, lambda tensor: tensor.format).items():
        names = [tensor.name for tensor in alike]
        stages |= dict(zip(names, stages_of(names, checkpoint=form == "safetensors"), strict=True))
    entries = [
        Entry(
            id=number,
            name=tensor.name,
            path=tensor.name,
            stage=stages[tensor.name],
            step=0,
            dtype=tensor.dtype,
            shape=tensor.shape,
            role=Role.NAMED,
            origin=None if tensor.copy_of is None else ids[tensor.copy_of],
            resolution=tensor.resolution,
            data=tensor,
        )
        for number, tensor in enumerate(tensors)
    ]
    times = {file: file.stat().st_mtime_ns for file in {tensor.file for tensor in tensors}}
    order = {x.name: "" for x in sorted(tensors, key=lambda tensor: times[tensor.file])}
    return Trace(path=str(path), complete=True, entries=entries, unread=unread, dumped_at=order)
