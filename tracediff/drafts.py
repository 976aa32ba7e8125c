"""Replaces a file with all of its new content or none, and leaves no litter for long."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from tracediff.trace.locks import alone_in, hold_lock, is_abandoned

_DRAFT = re.compile(r"tracediff-[0-9a-f]{32}\.partial")


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Yields an empty file to fill, which takes the place of `path` if the block succeeds."""
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"tracediff-{uuid4().hex}.partial")
    try:
        with alone_in(path.parent):
            _remove_abandoned(path.parent)
            held = draft.open("xb")
            hold_lock(held)
        with held:
            yield draft
            os.fsync(held.fileno())
            with suppress(OSError):  # There may be no old file, or no modes.
                shutil.copymode(path, draft)
            with alone_in(path.parent):
                held.close()  # Windows moves no open file.
                draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _remove_abandoned(folder: Path) -> None:
    """The drafts of processes that were killed."""
    for draft in folder.glob("tracediff-*.partial"):
        with suppress(OSError):
            if _DRAFT.fullmatch(draft.name) and is_abandoned(draft):
                draft.unlink()
