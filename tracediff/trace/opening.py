"""Opens whatever lies at a path as a trace."""

import os
from pathlib import Path

from tracediff.errors import DamagedTraceError, TracediffError
from tracediff.text import listed
from tracediff.trace.arrays import recorded_format
from tracediff.trace.foreign import read_foreign
from tracediff.trace.model import Trace
from tracediff.trace.reader import check_format, journals, read_trace


def open(path: str | os.PathLike[str]) -> Trace:
    """Open a trace, or a dump in .npz, .npy, safetensors or zarr format. No tensor is read yet."""
    try:
        return _open(Path(path))
    except OSError as error:
        raise TracediffError(f"cannot read {path}: {error.strerror}. Check the path.") from None


def _open(path: Path) -> Trace:
    if not path.exists():
        raise TracediffError(
            f"there is nothing at {path}. Check the path, or record it with `tracediff record`."
        )
    if (version := recorded_format(path)) is not None:
        check_format(path, version)  # First, because a later format may have another index.
    if journals(path):
        return read_trace(path)
    if version is not None:
        raise DamagedTraceError(path, "its index is missing")
    if inside := traces_in(path):
        raise TracediffError(f"{path} is a folder of traces. Name one: {listed(inside)}.")
    if (foreign := read_foreign(path)) is not None:
        return foreign
    raise TracediffError(
        f"{path} is not a trace. Give a folder that `tracediff record` wrote, an .npz, .npy or "
        ".safetensors file, a folder of those, or a zarr store."
    )


def traces_in(folder: Path) -> list[Path]:
    """The recorded traces that lie directly inside a folder."""
    return sorted(filter(_is_trace, folder.iterdir())) if folder.is_dir() else []


def _is_trace(folder: Path) -> bool:
    try:
        return bool(journals(folder))
    except PermissionError:  # Such as lost+found, beside the traces.
        return False
