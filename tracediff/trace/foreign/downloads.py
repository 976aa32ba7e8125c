"""A dump of one file at a URL, which each process that reads it downloads once."""

import atexit
import shutil
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path, PurePosixPath
from tempfile import mkdtemp
from threading import Lock
from uuid import uuid4

from tracediff.errors import TracediffError
from tracediff.progress import progress
from tracediff.trace.dtypes import Array
from tracediff.trace.foreign import read_foreign
from tracediff.trace.foreign.files import READERS
from tracediff.trace.model import Data, Trace
from tracediff.trace.stores.store import UnreachableError, error_text
from tracediff.trace.stores.urls import shown
from tracediff.trace.stores.zipped import open_file

_BLOCK = 1 << 22
_DOWNLOADING = Lock()


def read_downloaded(url: str) -> Trace | None:
    if PurePosixPath(shown(url)).suffix.lower() not in READERS:
        return None
    token = uuid4().hex  # The file may have changed since an earlier opening.
    dump = _local_copy(url, token)
    entries = [entry.replace(data=_Downloaded(url, token, entry.id)) for entry in dump]
    return replace(dump, path=shown(url), entries=entries)


@dataclass(frozen=True)
class _Downloaded:
    url: str
    token: str
    id: int

    def __repr__(self) -> str:
        return f"<tensor {self.id} of {shown(self.url)}>"

    def bits(self) -> Array:
        return self._local().bits()

    def verify(self) -> None:
        self._local().verify()

    def _local(self) -> Data:
        with _DOWNLOADING:
            data = _local_copy(self.url, self.token).by_id[self.id].data
        assert data is not None
        return data


@cache
def _local_copy(url: str, token: str) -> Trace:
    folder = mkdtemp(prefix="tracediff-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = Path(folder, PurePosixPath(shown(url)).name)
    try:
        with open_file(url) as source, path.open("wb") as copy:
            size = source.seek(0, 2)
            source.seek(0)
            with progress("Downloading", size) as advance:
                while block := source.read(_BLOCK):
                    advance(copy.write(block))
    except (OSError, UnreachableError) as error:
        raise TracediffError(f"cannot download {shown(url)}: {error_text(error)}.") from None
    dump = read_foreign(path)
    assert dump is not None
    return dump
