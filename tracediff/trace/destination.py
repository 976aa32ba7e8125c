"""Claims the path of a new trace without losing what was there."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from tracediff.errors import TracediffError
from tracediff.trace.journal import INDEX_FOLDER, is_journal, journals
from tracediff.trace.locks import alone_in, is_locked
from tracediff.trace.stores.folder import Folder
from tracediff.trace.stores.store import METADATA
from tracediff.trace.writer import TraceWriter

_URL_AS_PATH = re.compile(r"[A-Za-z][A-Za-z0-9+]+:/")  # A Path keeps one of the two slashes.


@dataclass(frozen=True)
class Destination:
    writer: TraceWriter
    previous: Path | None
    """Where the trace that is being replaced waits until the new one is complete."""

    def complete(self) -> None:
        self.writer.close()
        if self.previous:
            # The recording has succeeded, even if the old trace cannot be deleted.
            shutil.rmtree(self.previous, ignore_errors=True)

    def abandon(self) -> None:
        """Remove the new trace, and put back the one that it would have replaced."""
        with suppress(OSError):  # A full disk must not keep the old trace from its place.
            self.writer.close("abandoned")
        shutil.rmtree(self.writer.folder)
        if self.previous:
            self.previous.rename(self.writer.folder)


def claim(path: Path, *, force: bool) -> Destination:
    if _URL_AS_PATH.match(str(path)) and not Path(path.parts[0]).exists():
        raise TracediffError(
            "a trace is written to a folder, not to a URL. "
            "Choose a path, and then upload the trace with `tracediff archive`."
        )
    try:
        # Resolved now, because the recorded program may change its working directory.
        folder = Path(os.path.realpath(path))
        if folder.is_symlink():
            raise TracediffError(f"{path} is a link that leads to itself. Choose another path.")
        # Or else, of two that replace one trace, the second could set the first's folder aside.
        with alone_in(folder.parent):
            return _begin(folder, _set_aside(path, force) if _is_occupied(folder) else None)
    except FileExistsError:
        raise _busy(path) from None
    except OSError as error:
        raise TracediffError(
            f"cannot write a trace at {path}: {error.strerror}. Choose another path."
        ) from None


def _begin(folder: Path, previous: Path | None) -> Destination:
    try:
        return Destination(TraceWriter(folder), previous)
    except FileExistsError:
        raise  # What is there now belongs to another recording.
    except OSError:
        shutil.rmtree(folder / INDEX_FOLDER, ignore_errors=True)
        with suppress(OSError):
            (folder / METADATA).unlink()
        if previous:
            previous.replace(folder)
        raise


def _is_occupied(folder: Path) -> bool:
    return folder.exists() and not (folder.is_dir() and not any(folder.iterdir()))


def _set_aside(path: Path, force: bool) -> Path:
    folder = path.resolve()
    parts = journals(folder)
    is_trace = any(map(is_journal, parts)) or _was_killed_at_once(folder)
    if not is_trace and Folder.at(folder).recorded_format() is None:
        raise TracediffError(
            f"{path} exists and is not a trace, so it is never replaced. Choose another path."
        )
    if any(map(is_locked, parts)):
        raise _busy(path)
    if not force:
        raise TracediffError(
            f"there is already a trace at {path}. "
            "Choose another path, or replace it with --force (force=True)."
        )
    names = (f"{folder.name}.previous{f'-{n}' if n > 1 else ''}" for n in count(1))
    return folder.rename(next(p for p in map(folder.with_name, names) if not p.exists()))


def _was_killed_at_once(folder: Path) -> bool:
    index = folder / INDEX_FOLDER
    if not index.is_dir() or list(folder.iterdir()) != [index]:
        return False
    return set(index.iterdir()) == {path for path in journals(folder) if not path.stat().st_size}


def _busy(path: Path) -> TracediffError:
    return TracediffError(f"another recording is writing to {path}. Wait, or choose another path.")
