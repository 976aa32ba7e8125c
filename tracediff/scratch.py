"""Folders for work in progress. The next run removes one that a kill has left behind."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tracediff.errors import TracediffError
from tracediff.trace.locks import hold_lock, is_abandoned

_PREFIX = "tracediff-"
_MARK = ".tracediff-scratch"
"""The file that tells a scratch folder from a user's. Its owner keeps it locked."""


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A new folder inside `parent`, or among the temporary files, for the length of the block."""
    parent = Path(os.path.realpath(parent or tempfile.gettempdir()))
    try:
        parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(parent)
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    except OSError as error:
        raise TracediffError(
            f"cannot write in {parent}: {error.strerror}. Choose another path."
        ) from None
    try:
        # Locked before it has its name, or another run could take it for abandoned.
        unnamed = folder / (_MARK if os.name == "nt" else f"{_MARK}.new")
        with unnamed.open("xb") as mark:
            hold_lock(mark)
            if unnamed.name != _MARK:
                unnamed.rename(folder / _MARK)
            yield folder
    finally:
        _remove_tree(folder)


def _remove_tree(folder: Path) -> None:
    """Remove a folder of our own, even if a program has made parts of it read-only."""
    for parent, names, _ in os.walk(folder):
        for inner in (Path(parent, name) for name in names):
            if not inner.is_symlink():
                with suppress(OSError):
                    inner.chmod(stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if not folder.is_symlink() and is_abandoned(folder / _MARK):
                (folder / _MARK).unlink()  # Windows refuses this while the owner lives.
                _remove_tree(folder)
