"""Puts a finished archive at a path or a URL: all of it, or none."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from tracediff.errors import TracediffError
from tracediff.progress import progress
from tracediff.trace.stores.store import UnreachableError, is_lfs_pointer, reason_for
from tracediff.trace.stores.urls import Remote, is_url, shown
from tracediff.trace.stores.zipped import ZIP_MAGIC, open_file

_ARCHIVE_START = re.compile(ZIP_MAGIC + rb".{26}zarr\.json", re.DOTALL)
_HEAD = 64


@contextmanager
def delivered(destination: str, *, force: bool) -> Iterator[Path]:
    """Yields the file to write, which goes to the destination if the block succeeds."""
    try:
        with (_uploaded if is_url(destination) else _renamed)(destination, force) as draft:
            yield draft
    except (OSError, UnreachableError) as error:
        raise TracediffError(
            f"cannot write {shown(destination)}: {reason_for(error)}. No archive was made."
        ) from None


@contextmanager
def _renamed(destination: str, force: bool) -> Iterator[Path]:
    path = Path(os.path.realpath(destination))
    if path.exists() or destination.endswith(("/", os.sep)):
        _check_replaceable(destination, is_file=path.is_file(), force=force)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid4().hex}.partial")
    try:
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _uploaded(url: str, force: bool) -> Iterator[Path]:
    remote = Remote(url)
    try:
        is_file, replaces = not url.endswith("/") and remote.file_size() is not None, True
    except FileNotFoundError:
        is_file = replaces = False
    if replaces:
        _check_replaceable(url, is_file=is_file, force=force)
    # Not every file system keeps the old file until the new one is whole.
    target = f"{remote.path}.{uuid4().hex}.partial" if replaces else remote.path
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
        is_pointer = is_lfs_pointer(file)
        file.seek(0)
        head = file.read(_HEAD)
    if head and not (_ARCHIVE_START.match(head) or is_pointer):
        raise TracediffError(
            f"{name} exists and is not an archive of a trace, so it is never replaced. "
            "Choose another path."
        )
    if head and not force:
        raise TracediffError(
            f"there is already an archive at {name}. Choose another path, or add --force."
        )
