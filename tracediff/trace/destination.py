"""Claims the path of a new trace without losing what was there."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from tracediff.errors import TracediffError
from tracediff.streams import warn
from tracediff.trace.arrays import ARRAY_FOLDER, group_files
from tracediff.trace.journal import INDEX_FOLDER, journal_path, journals
from tracediff.trace.locks import alone_in, is_locked
from tracediff.trace.own_files import move_trace, own_files, remove_if_empty, remove_trace
from tracediff.trace.rank_info import ALONE, RankInfo, all_have_finished, is_awaited, replaced_by
from tracediff.trace.writer import TraceWriter

_URL_AS_PATH = re.compile(r"[A-Za-z][A-Za-z0-9+]+:/")  # A Path keeps one of the two slashes.


@dataclass(frozen=True)
class Destination:
    writer: TraceWriter
    previous: Path | None
    """Where the trace that is being replaced waits until the new one is complete."""
    rank_info: RankInfo = ALONE
    found_folder: bool = False
    """Whether the folder was there before, and so stays even if it ends up empty."""

    def complete(self) -> None:
        with alone_in(self.writer.folder.parent):
            self.writer.close()
            is_last = self.rank_info.ranks == 1 or all_have_finished(
                self.rank_info, self.writer.folder
            )
        if self.previous and is_last:
            with suppress(OSError):  # The recording has succeeded, even if this does not.
                remove_trace(self.previous)
                remove_if_empty(self.previous)

    def complete_empty(self) -> bool:
        """End a part that holds no tensor. If no other part does, remove the trace: then False."""
        folder = self.writer.folder
        with alone_in(folder.parent):
            self.writer.close()
            has_arrays = any(ARRAY_FOLDER.fullmatch(path.name) for path in folder.iterdir())
            if not has_arrays and all_have_finished(self.rank_info, folder):
                self._remove()
                return False
        self.complete()
        return True

    def abandon(self) -> None:
        """Remove this part. The last rank to do so puts back the trace that was there."""
        with suppress(OSError):  # A full disk must not keep the old trace from its place.
            self.writer.close("abandoned")
        with alone_in(self.writer.folder.parent):
            own = journal_path(self.writer.folder, self.rank_info.rank)
            if set(journals(self.writer.folder)) <= {own}:
                self._remove()
            else:
                own.unlink()

    def _remove(self) -> None:
        _put_back(self.writer.folder, self.previous)
        if not self.found_folder:
            remove_if_empty(self.writer.folder)


def claim(path: Path, *, force: bool, rank_info: RankInfo = ALONE) -> Destination:
    with _holding(path) as folder:
        if rank_info.ranks > 1 and is_awaited(rank_info, folder):
            return _with_writer(folder, replaced_by(folder), rank_info)
        found_folder = folder.exists()
        previous = _set_aside(path, force) if _is_occupied(folder) else None
        return replace(_begin(folder, previous, rank_info), found_folder=found_folder)


def check_claim(path: Path, *, force: bool) -> None:
    """Refuse now, before long work, a path that a finished trace could not be moved to."""
    with _holding(path) as folder:
        if _is_occupied(folder):
            _check_replaceable(path, force)


def move_in(traces: Mapping[Path, Path], *, force: bool, keeps_previous: bool = False) -> None:
    """Put traces from elsewhere on the disk at their paths in one folder, all in one turn.

    What was at each path goes, even if no trace comes, unless it is kept as `PATH.previous`.
    """
    with _holding(next(iter(traces))):
        for path, source in traces.items():
            folder = path.resolve()
            is_replaced = journals(folder) or (journals(source) and _is_occupied(folder))
            previous = _set_aside(path, force) if is_replaced else None
            try:
                move_trace(source, folder)
            except OSError:
                _put_back(folder, previous)
                raise
            if previous and keeps_previous:
                warn_of_previous(previous)
            elif previous:
                remove_trace(previous)
                remove_if_empty(previous)
                remove_if_empty(folder)


def warn_of_previous(previous: Path) -> None:
    warn(f"the new trace is incomplete, so the old one is kept at {previous}")


@contextmanager
def _holding(path: Path) -> Iterator[Path]:
    """Yields the real folder, while no other process claims it or one beside it."""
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
            yield folder
    except FileExistsError:
        raise _busy(path) from None
    except OSError as error:
        raise TracediffError(
            f"cannot write a trace at {path}: {error.strerror}. Choose another path."
        ) from None


def _with_writer(folder: Path, previous: Path | None, rank_info: RankInfo) -> Destination:
    replaces = previous.name if previous and rank_info.ranks > 1 else ""
    writer = TraceWriter(
        folder, rank=rank_info.rank, ranks=rank_info.ranks, run=rank_info.run, replaces=replaces
    )
    return Destination(writer, previous, rank_info)


def _begin(folder: Path, previous: Path | None, rank_info: RankInfo) -> Destination:
    try:
        return _with_writer(folder, previous, rank_info)
    except FileExistsError:
        raise  # What is there now belongs to another recording.
    except OSError:
        _put_back(folder, previous)
        raise


def _put_back(folder: Path, previous: Path | None) -> None:
    remove_trace(folder)
    if previous:
        move_trace(previous, folder)
        remove_if_empty(previous)


def _is_occupied(folder: Path) -> bool:
    return folder.exists() and not (folder.is_dir() and not any(folder.iterdir()))


def _set_aside(path: Path, force: bool) -> Path:
    """Only the trace moves. Whatever else the folder holds stays where it is."""
    _check_replaceable(path, force)
    folder = path.resolve()
    names = (f"{folder.name}.previous{f'-{n}' if n > 1 else ''}" for n in count(1))
    previous = next(p for p in map(folder.with_name, names) if not os.path.lexists(p))
    move_trace(folder, previous)
    return previous


def _check_replaceable(path: Path, force: bool) -> None:
    folder = path.resolve()
    own = set(own_files(folder))
    # The places that a new trace writes to, whatever tensors it holds.
    needed = {*journals(folder), *(folder / key for key in group_files())}
    if not (own & needed or _was_killed_at_once(folder)) or any(map(os.path.lexists, needed - own)):
        raise TracediffError(
            f"{path} exists and is not a trace, so it is never replaced. Choose another path."
        )
    if any(map(is_locked, journals(folder))):
        raise _busy(path)
    if not force:
        raise TracediffError(
            f"there is already a trace at {path}. "
            "Choose another path, or replace it with --force (force=True)."
        )


def _was_killed_at_once(folder: Path) -> bool:
    index = folder / INDEX_FOLDER
    return index.is_dir() and list(folder.iterdir()) == [index] and not any(index.iterdir())


def _busy(path: Path) -> TracediffError:
    return TracediffError(f"another recording is writing to {path}. Wait, or choose another path.")
