"""The names in a folder and its subfolders, as far as they can be listed in a moment."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from tracediff.trace.journal import INDEX_FOLDER
from tracediff.trace.stores.store import METADATA

Listing = dict[Path, set[str]]
"""For each folder that was listed, the names in it. A folder comes after its parent."""

_MOST_NAMES = 20_000
_NOT_OUTPUTS = ({"pyvenv.cfg"}, {INDEX_FOLDER, METADATA})


def listing_of(root: Path, left_out: Collection[Path]) -> Listing:
    """The nearest folders first. Hidden ones, Python's environments and traces are not entered."""
    listing: Listing = {}
    pending, count = [root], 0
    for folder in pending:
        if count > _MOST_NAMES:
            break
        with suppress(OSError), os.scandir(folder) as scan:
            entries = list(scan)
            names = {entry.name for entry in entries}
            if folder == root or not any(marks <= names for marks in _NOT_OUTPUTS):
                listing[folder] = names
                count += len(names)
                inner = (Path(x.path) for x in entries if x.is_dir(follow_symlinks=False))
                pending += (x for x in inner if not (x.name.startswith(".") or x in left_out))
    return listing


def made_since(listing: Listing) -> Iterator[Path]:
    """The files and folders that have appeared in the listed folders."""
    for folder, names in listing.items():
        with suppress(OSError):
            yield from (path for path in folder.iterdir() if path.name not in names)
