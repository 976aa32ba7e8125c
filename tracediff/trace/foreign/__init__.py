"""Other people's dumps, opened as traces of named tensors."""

from collections.abc import Sequence
from pathlib import Path

from tracediff.grouping import grouped
from tracediff.trace.foreign.files import tensors_in
from tracediff.trace.foreign.folders import read_folder
from tracediff.trace.foreign.keys import stages_of
from tracediff.trace.foreign.tensor import ForeignTensor, reading
from tracediff.trace.model import Entry, Role, Trace, UnreadFile
from tracediff.trace.stages import Stage


def read_foreign(path: Path) -> Trace | None:
    """None if there is no tensor file at the path."""
    # Absolute, because tensors are read later, maybe from another working directory.
    with reading(path):
        if path.is_dir():
            return (found := read_folder(path.absolute())) and _as_trace(path, *found)
        tensors = tensors_in(path.absolute())
    return None if tensors is None else _as_trace(path, tensors, ())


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
            data=tensor,
        )
        for number, tensor in enumerate(tensors)
    ]
    return Trace(path=str(path), complete=True, entries=entries, unread=unread)
