"""Opens whatever lies at a path or a URL as a trace."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from tracediff.errors import DamagedTraceError, TracediffError
from tracediff.text import listed
from tracediff.trace.arrays import ARRAY_FOLDER
from tracediff.trace.foreign import read_foreign
from tracediff.trace.foreign.downloads import read_downloaded
from tracediff.trace.foreign.files import READERS
from tracediff.trace.journal import INDEX_FOLDER, journals
from tracediff.trace.model import Trace
from tracediff.trace.reader import check_format, read_trace
from tracediff.trace.stores.folder import Folder
from tracediff.trace.stores.remote_folder import RemoteFolder
from tracediff.trace.stores.store import (
    LFS_POINTER,
    METADATA,
    SlowStore,
    UnreachableError,
    error_text,
    is_lfs_pointer,
)
from tracediff.trace.stores.urls import Remote, is_url, shown
from tracediff.trace.stores.zipped import ZIP_MAGIC, Zipped, open_file


def open(path: str | os.PathLike[str]) -> Trace:
    """Open a trace or its archive, or a dump: NumPy's, torch.save's, safetensors or zarr.

    `path` may be an fsspec URL. No tensor is read yet.
    """
    location = os.fspath(path)
    if (store := store_at(location)) is not None:
        return read_trace(store)
    with _reaching(location):
        dump = read_downloaded(location) if is_url(location) else _read_local_dump(Path(location))
    if dump is None:
        dumps = "" if is_url(location) else ", a folder of those, or a zarr store"
        raise TracediffError(
            f"{shown(location)} is not a trace. Give a folder that `tracediff record` wrote, its "
            f"archive, an .npz, .npy, .pt or .safetensors file{dumps}."
        )
    return dump


def store_at(location: str) -> Folder | SlowStore | None:
    """The store of a recorded trace. None for anything else, such as a dump."""
    with _reaching(location):
        store = _remote_store(location) if is_url(location) else _local_store(Path(location))
        if store is None:
            return None
        if (version := store.recorded_format()) is not None:
            check_format(store, version)  # First, because a later format may have another index.
        if store.journals():
            return store
    if version is not None:
        raise DamagedTraceError(store.name, "its index is missing")
    return None


def traces_in(folder: Path) -> list[Path]:
    """The recorded traces and the archives that lie directly inside a folder."""
    with _reaching(str(folder)):
        if not folder.is_dir() or journals(folder):
            return []
        return sorted(filter(_is_trace, folder.iterdir()))


@contextmanager
def _reaching(location: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise TracediffError(
            f"there is nothing at {shown(location)}. "
            "Check the path, or record it with `tracediff record`."
        ) from None
    except (OSError, UnreachableError) as error:
        what = "the URL, the network and your credentials" if is_url(location) else "the path"
        raise TracediffError(
            f"cannot read {shown(location)}: {error_text(error)}. Check {what}."
        ) from None


def _local_store(path: Path) -> Folder | Zipped | None:
    if not path.exists():
        raise FileNotFoundError(path)
    if path.is_dir():
        return Folder.at(path)
    return _archive(str(path)) if path.is_file() else None


def _remote_store(url: str) -> SlowStore | None:
    return RemoteFolder(url, shown(url)) if Remote(url).file_size() is None else _archive(url)


def _archive(location: str) -> Zipped | None:
    name = shown(location)
    with open_file(location) as file:
        if is_lfs_pointer(file):
            raise TracediffError(f"{name} {LFS_POINTER}.")
        file.seek(0)
        is_zip = file.read(len(ZIP_MAGIC)) == ZIP_MAGIC
    suffix = PurePosixPath(name).suffix.lower()
    if suffix == ".zip" or (is_zip and suffix not in READERS):
        return Zipped(location, name)
    return None


def _read_local_dump(path: Path) -> Trace | None:
    around = path.absolute().parent
    if (path.name == INDEX_FOLDER or ARRAY_FOLDER.fullmatch(path.name)) and journals(around):
        raise TracediffError(f"{path} is not a trace, but a part of one. Name {around}.")
    if path.is_dir() and any(map(_is_recorded_array, path.iterdir())):
        raise DamagedTraceError(path, "its index is missing")
    inside = traces_in(path)
    # A dump's folder may hold a stray zip, but never a recorded trace.
    dump = None if any(map(Path.is_dir, inside)) else read_foreign(path)
    if dump is None and inside:
        raise TracediffError(f"{path} is a folder of traces. Name one: {listed(inside)}.")
    return dump


def _is_recorded_array(path: Path) -> bool:
    return bool(ARRAY_FOLDER.fullmatch(path.name)) and (path / METADATA).is_file()


def _is_trace(path: Path) -> bool:
    try:
        if path.suffix.lower() == ".zip" and path.is_file():
            return not path.name.startswith("._")
        return bool(journals(path))
    except PermissionError:  # Such as lost+found, beside the traces.
        return False
