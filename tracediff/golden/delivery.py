"""Puts a finished archive at a path or a URL: all of it, or none."""

import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO
from zipfile import BadZipFile, ZipFile

from tracediff.drafts import drafted
from tracediff.errors import TracediffError
from tracediff.progress import progress
from tracediff.trace.arrays import METADATA_START
from tracediff.trace.own_files import OWN_KEY
from tracediff.trace.stores.store import UnreachableError, error_text, is_lfs_pointer
from tracediff.trace.stores.urls import Remote, is_url, shown
from tracediff.trace.stores.zipped import ZIP_MAGIC, open_file

_ARCHIVE_START = re.compile(ZIP_MAGIC + rb".{26}zarr\.json(.*)", re.DOTALL)
_HEAD = 256


@contextmanager
def delivered(destination: str, *, force: bool) -> Iterator[Path]:
    """Yields the file to write, which goes to the destination if the block succeeds."""
    try:
        with (_uploaded if is_url(destination) else _renamed)(destination, force) as draft:
            yield draft
    except (OSError, UnreachableError) as error:
        raise TracediffError(
            f"cannot write {shown(destination)}: {error_text(error)}. No archive was made."
        ) from None


@contextmanager
def _renamed(destination: str, force: bool) -> Iterator[Path]:
    path = Path(destination)
    if path.exists() or destination.endswith(("/", os.sep)):
        _check_replaceable(destination, is_file=path.is_file(), force=force)
    with drafted(path) as draft:
        yield draft


@contextmanager
def _uploaded(url: str, force: bool) -> Iterator[Path]:
    remote = Remote(url)
    try:
        is_file, replaces = not url.endswith("/") and remote.file_size() is not None, True
    except FileNotFoundError:
        is_file = replaces = False
    if replaces:
        _check_replaceable(url, is_file=is_file, force=force)
    # Not every file system keeps the old file until the new one is whole. The name is always
    # the same, so that the next upload takes the place of one that was killed.
    target = f"{remote.path}.tracediff-partial" if replaces else remote.path
    with TemporaryDirectory(prefix="tracediff-") as folder:
        yield (draft := Path(folder, "archive.zip"))
        try:
            _upload(draft, remote, target)
            if replaces:
                with remote.reaching() as files:
                    files.mv(target, remote.path)
        except BaseException:
            with suppress(OSError, UnreachableError), remote.reaching() as files:
                files.rm_file(target)
            raise


def _upload(draft: Path, remote: Remote, target: str) -> None:
    from fsspec.callbacks import Callback

    size = draft.stat().st_size
    with progress("Uploading", size) as advance, remote.reaching() as files:
        callback = Callback()
        callback.relative_update = advance
        files.put_file(str(draft), target, callback=callback)
        if (arrived := files.size(target)) != size:
            raise UnreachableError(f"{arrived:,} of {size:,} bytes arrived")


def _check_replaceable(destination: str, *, is_file: bool, force: bool) -> None:
    name = shown(destination)
    if not is_file:
        raise TracediffError(f"{name} is not a file. Name the archive, as in golden.zip.")
    with open_file(destination) as file:
        if not file.read(1):
            return
        file.seek(0)
        is_ours = (is_lfs_pointer(file) and name.lower().endswith(".zip")) or _is_archive(file)
    if not is_ours:
        raise TracediffError(
            f"{name} exists and is not an archive of a trace, so it is never replaced. "
            "Choose another path."
        )
    if not force:
        raise TracediffError(
            f"there is already an archive at {name}. Choose another path, or add --force."
        )


def _is_archive(file: IO[bytes]) -> bool:
    """By its first member, which even a damaged one has; and with nothing added since."""
    file.seek(0)
    start = _ARCHIVE_START.match(file.read(_HEAD))
    try:
        group = zlib.decompressobj(-zlib.MAX_WBITS).decompress(start[1]) if start else b""
    except zlib.error:
        return False
    with suppress(BadZipFile), ZipFile(file) as archive:
        if not all(map(OWN_KEY.fullmatch, archive.namelist())):
            return False
    return group.startswith(METADATA_START[0])
