"""What every home of a trace offers, and how reading from one fails."""

import json
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import IO, Any
from uuid import uuid4

from tracediff.trace.stores.spool import Spool

METADATA = "zarr.json"
LFS_POINTER = "is a Git LFS pointer in place of the file: run `git lfs pull`"
_LFS_MAGIC = b"version https://git-lfs"
_LARGEST_METADATA = 1 << 20


class UnsoundError(ValueError):
    """A file is not what was written. The text continues a sentence that names the file."""


class UnreachableError(Exception):
    """A server did not answer as it should. Not an OSError, which zipfile would call damage."""


class Store(ABC):
    """Files by key. A missing one raises FileNotFoundError."""

    name: str
    """What messages call it."""

    @abstractmethod
    def journals(self) -> list[str]:
        """The keys of the ranks' journals."""

    @abstractmethod
    def size(self, key: str) -> int: ...

    @abstractmethod
    def open(self, key: str) -> AbstractContextManager[IO[bytes]]: ...

    def metadata(self, folder: str = "") -> Any:
        """The zarr metadata of the group, or of an array in it."""
        with self.open(f"{folder}/{METADATA}".lstrip("/")) as file:
            return json.loads(file.read(_LARGEST_METADATA))

    def recorded_format(self) -> int | None:
        """The format version in the group. None for one that tracediff did not write."""
        try:
            return int(self.metadata()["attributes"]["tracediff"]["format"])
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            return None

    def holds_lfs_pointer(self, key: str) -> bool:
        with self.open(key) as file:
            return is_lfs_pointer(file)


class SlowStore(Store):
    """One whose files must be fetched or inflated, and so are kept once they have been."""

    def __init__(self, location: str, name: str) -> None:
        self.location, self.name = location, name
        self.spool = Spool()
        self._token = uuid4().hex

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (type(self), self.location, self.name, self._token)


@lru_cache(maxsize=8)
def _reopened(kind: type[SlowStore], location: str, name: str, token: str) -> SlowStore:
    """A process that is sent many tensors of one opening of a store opens it only once."""
    store = kind(location, name)
    store._token = token
    return store


def is_lfs_pointer(file: IO[bytes]) -> bool:
    return file.read(len(_LFS_MAGIC)) == _LFS_MAGIC


def reason_for(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error).rstrip(".")
