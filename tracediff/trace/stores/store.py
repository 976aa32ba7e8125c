"""What every home of a trace offers, and how reading from one fails."""

import json
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import IO, Any
from uuid import uuid4

import numpy as np

from tracediff.trace.limits import PACK_BYTES
from tracediff.trace.stores.spool import Spool

METADATA = "zarr.json"
LFS_POINTER = "is a Git LFS pointer in place of the file: run `git lfs pull`"
_LFS_MAGIC = b"version https://git-lfs"
_LARGEST_METADATA = 1 << 20
_PACKS_KEPT = 8


class UnsoundError(ValueError):
    """A file is not what was written. The text continues a sentence that names the file."""


class UnreachableError(Exception):
    """A server did not answer as it should. Not an OSError, which zipfile would call damage."""


class Store(ABC):
    """Files by key. A missing one raises FileNotFoundError."""

    def __init__(self, name: str) -> None:
        self.name = name
        """What messages call it."""
        self._packs: dict[str, bytes] = {}

    @abstractmethod
    def journals(self) -> list[str]:
        """The keys of the ranks' journals."""

    @abstractmethod
    def size(self, key: str) -> int: ...

    @abstractmethod
    def open(self, key: str) -> AbstractContextManager[IO[bytes]]: ...

    def pack(self, key: str) -> bytes:
        """All of a pack. The last few are kept, since neighbours tend to be read together."""
        if (raw := self._packs.get(key)) is None:
            if self.size(key) > PACK_BYTES:
                raise UnsoundError(f"lies in a pack of more than {PACK_BYTES:,} bytes")
            raw = self._read_pack(key)
            # A new dictionary, since other threads may be reading this one.
            self._packs = dict([*self._packs.items()][1 - _PACKS_KEPT :]) | {key: raw}
        return raw

    def _read_pack(self, key: str) -> bytes:
        with self.open(key) as file:
            return file.read(PACK_BYTES)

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
        super().__init__(name)
        self.location = location
        self.spool = Spool()
        self._token = uuid4().hex

    def _read_pack(self, key: str) -> bytes:
        size, read = self.size(key), super()._read_pack
        self.spool.keep(key, size, lambda: [read(key)[:size].ljust(size, b"\0")])
        return self.spool.array(key, np.dtype("uint8"), (size,)).tobytes()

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


def error_text(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error).rstrip(".")
