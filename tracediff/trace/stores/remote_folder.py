"""A trace's folder at a URL."""

from fnmatch import fnmatchcase
from posixpath import basename
from threading import Lock
from typing import IO

from tracediff.trace.journal import INDEX_FOLDER, JOURNAL_PATTERN
from tracediff.trace.stores.store import SlowStore
from tracediff.trace.stores.urls import Remote


class RemoteFolder(SlowStore):
    def __init__(self, location: str, name: str) -> None:
        super().__init__(location, name)
        self._remote = Remote(location)
        self._root = self._remote.path.rstrip("/")
        self._sizes: dict[str, int] | None = None
        self._listing = Lock()

    def journals(self) -> list[str]:
        try:
            with self._remote.reaching() as files:
                names = map(basename, files.ls(f"{self._root}/{INDEX_FOLDER}", detail=False))
        except FileNotFoundError:
            return []
        return sorted(f"{INDEX_FOLDER}/{n}" for n in names if fnmatchcase(n, JOURNAL_PATTERN))

    def size(self, key: str) -> int:
        path = f"{self._root}/{key}"
        if "/" not in key or key.startswith(f"{INDEX_FOLDER}/"):
            # Not from the listing: until it proves to be a trace, this may be a whole bucket.
            with self._remote.reaching() as files:
                return int(files.size(path))
        if (size := self._listed().get(path)) is None:
            raise FileNotFoundError(key)
        return size

    def open(self, key: str) -> IO[bytes]:
        return self._remote.open(f"{self._root}/{key}", self.size(key))

    def _listed(self) -> dict[str, int]:
        """One request gives a thousand sizes."""
        with self._listing:
            if self._sizes is None:
                with self._remote.reaching() as files:
                    found = files.find(self._root, detail=True)
                    self._sizes = {path: int(about["size"]) for path, about in found.items()}
            return self._sizes
