"""Tells a trace's own files from whatever else is kept in its folder, and touches only those."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from tracediff.trace.arrays import ARRAY_FOLDER, METADATA_START
from tracediff.trace.journal import INDEX_FOLDER, JOURNAL_START
from tracediff.trace.stores.store import METADATA, is_lfs_pointer

OWN_KEY = re.compile(
    rf"(({ARRAY_FOLDER.pattern}|{INDEX_FOLDER})/)?zarr\.json"
    rf"|({ARRAY_FOLDER.pattern}|{INDEX_FOLDER})/c(\.0)*"
    rf"|{INDEX_FOLDER}/rank-\d+\.jsonl"
)
"""Every path that a trace has a file at, from its root."""


def own_files(folder: Path) -> list[Path]:
    """The index comes first, so a trace that is half moved or removed never reads as whole."""
    inside = _listing(folder)
    arrays = [path for path in inside if ARRAY_FOLDER.fullmatch(path.name)]
    files = [file for part in (folder / INDEX_FOLDER, *arrays) for file in _files_of_array(part)]
    return files + [path for path in inside if path.name == METADATA and _was_written_here(path)]


def remove_trace(folder: Path) -> None:
    _remove(own_files(folder), folder)


def remove_array(array: Path) -> None:
    _remove(list(_files_of_array(array)), array.parent)
    _prune([array])


def move_trace(source: Path, target: Path) -> None:
    """Move all of a trace's files or, after an error, none."""
    keys = [file.relative_to(source) for file in own_files(source)]
    moved: list[Path] = []
    try:
        for key in keys:
            (target / key).parent.mkdir(parents=True, exist_ok=True)
            (source / key).rename(target / key)
            moved.append(key)
    except BaseException:
        for key in reversed(moved):
            (target / key).rename(source / key)
        _prune({target / key.parent for key in keys} - {target})
        raise
    _prune({source / key.parent for key in keys} - {source})


def remove_if_empty(folder: Path) -> None:
    _prune([folder])


def _files_of_array(array: Path) -> Iterator[Path]:
    files = [] if array.is_symlink() else _listing(array)
    ours = [file for file in files if OWN_KEY.fullmatch(f"{array.name}/{file.name}")]
    # A chunk can hold any bytes, so it goes by its metadata, which a kill may have left out.
    is_our_array = array / METADATA not in ours or _was_written_here(array / METADATA)
    for file in ours:
        if _was_written_here(file) if file.suffix == ".jsonl" else is_our_array and file.is_file():
            yield file


def _was_written_here(path: Path) -> bool:
    """A kill leaves an empty file, and a checkout without Git LFS a pointer."""
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(max(map(len, METADATA_START)))
        file.seek(0)
        return not head or head.startswith((JOURNAL_START, *METADATA_START)) or is_lfs_pointer(file)


def _listing(folder: Path) -> list[Path]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return sorted(folder.iterdir())
    return []


def _remove(files: list[Path], root: Path) -> None:
    for file in files:
        file.unlink(missing_ok=True)
    _prune({file.parent for file in files} - {root})


def _prune(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):  # It holds something of the user's.
            folder.rmdir()
