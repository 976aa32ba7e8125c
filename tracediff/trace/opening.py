"""Opens whatever lies at a path as a trace."""

import os
from pathlib import Path

from tracediff.errors import DamagedTraceError, TracediffError
from tracediff.text import listed
from tracediff.trace.arrays import METADATA
from tracediff.trace.foreign import read_foreign
from tracediff.trace.model import Trace
from tracediff.trace.reader import journals, read_trace


def open(path: str | os.PathLike[str]) -> Trace:
    """Open a trace, or a dump in .npz, .npy, safetensors or zarr format. No tensor is read yet."""
    path = Path(path)
    if not path.exists():
        raise TracediffError(
            f"there is nothing at {path}. Check the path, or record it with `tracediff record`."
        )
    if journals(path):
        return read_trace(path)
    if _was_recorded(path):
        raise DamagedTraceError(path, "its index is missing")
    if (foreign := read_foreign(path)) is not None:
        return foreign
    if inside := traces_in(path):
        raise TracediffError(f"{path} is a folder of traces. Name one: {listed(inside)}.")
    raise TracediffError(
        f"{path} is not a trace. Give a folder that `tracediff record` wrote, an .npz, .npy or "
        ".safetensors file, a folder of those, or a zarr store."
    )


def traces_in(folder: Path) -> list[Path]:
    """The recorded traces that lie directly inside a folder."""
    return sorted(filter(journals, folder.iterdir())) if folder.is_dir() else []


def _was_recorded(folder: Path) -> bool:
    metadata = folder / METADATA
    return metadata.is_file() and b'"attributes": {"tracediff":' in metadata.read_bytes()
