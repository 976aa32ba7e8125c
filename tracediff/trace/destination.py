"""Claims the path of a new trace without losing what was there."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from tracediff.errors import TracediffError
from tracediff.trace.arrays import ARRAY_FOLDER
from tracediff.trace.journal import INDEX_FOLDER, is_journal, journal_path, journals
from tracediff.trace.locks import alone_in, is_locked
from tracediff.trace.seats import ALONE, Seat, all_have_finished, is_awaited, replaced_by
from tracediff.trace.stores.folder import Folder
from tracediff.trace.stores.store import METADATA
from tracediff.trace.writer import TraceWriter

_URL_AS_PATH = re.compile(r"[A-Za-z][A-Za-z0-9+]+:/")  # A Path keeps one of the two slashes.


@dataclass(frozen=True)
class Destination:
    writer: TraceWriter
    previous: Path | None
    """Where the trace that is being replaced waits until the new one is complete."""
    seat: Seat = ALONE

    def complete(self) -> None:
        with alone_in(self.writer.folder.parent):
            self.writer.close()
            is_last = self.seat.ranks == 1 or all_have_finished(self.seat, self.writer.folder)
        if self.previous and is_last:
            # The recording has succeeded, even if the old trace cannot be deleted.
            shutil.rmtree(self.previous, ignore_errors=True)

    def complete_empty(self) -> bool:
        """End a part that holds no tensor. If no other part does, remove the trace: then False."""
        folder = self.writer.folder
        with alone_in(folder.parent):
            self.writer.close()
            has_arrays = any(ARRAY_FOLDER.fullmatch(path.name) for path in folder.iterdir())
            if not has_arrays and all_have_finished(self.seat, folder):
                self._remove()
                return False
        self.complete()
        return True

    def abandon(self) -> None:
        """Remove this part. The last rank to do so puts back the trace that was there."""
        with suppress(OSError):  # A full disk must not keep the old trace from its place.
            self.writer.close("abandoned")
        with alone_in(self.writer.folder.parent):
            own = journal_path(self.writer.folder, self.seat.rank)
            if set(journals(self.writer.folder)) <= {own}:
                self._remove()
            else:
                own.unlink()

    def _remove(self) -> None:
        shutil.rmtree(self.writer.folder)
        if self.previous:
            self.previous.rename(self.writer.folder)


def claim(path: Path, *, force: bool, seat: Seat = ALONE) -> Destination:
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
        with suppress(FileExistsError):
            folder.parent.mkdir(parents=True)
        # Or else, of two that replace one trace, the second could set the first's folder aside.
        with alone_in(folder.parent):
            if seat.ranks > 1 and is_awaited(seat, folder):
                return _seated(folder, replaced_by(folder), seat)
            return _begin(folder, _set_aside(path, force) if _is_occupied(folder) else None, seat)
    except FileExistsError:
        raise _busy(path) from None
    except OSError as error:
        raise TracediffError(
            f"cannot write a trace at {path}: {error.strerror}. Choose another path."
        ) from None


def _seated(folder: Path, previous: Path | None, seat: Seat) -> Destination:
    replaces = previous.name if previous and seat.ranks > 1 else ""
    writer = TraceWriter(folder, rank=seat.rank, ranks=seat.ranks, run=seat.run, replaces=replaces)
    return Destination(writer, previous, seat)


def _begin(folder: Path, previous: Path | None, seat: Seat) -> Destination:
    try:
        return _seated(folder, previous, seat)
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
