"""An entry's bits in a store, checked against its shape and its checksum."""

import math
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from xxhash import xxh3_128, xxh3_128_hexdigest

from tracediff.errors import DamagedTraceError, TracediffError
from tracediff.frozen import Frozen
from tracediff.trace.dtypes import OPAQUE_ITEM_SIZES, Array, dtype_named
from tracediff.trace.mapped import map_array
from tracediff.trace.stores.folder import Folder
from tracediff.trace.stores.store import (
    LFS_POINTER,
    SlowStore,
    UnreachableError,
    UnsoundError,
    error_text,
)

_FAILURES = (UnsoundError, OSError, UnreachableError)
_BLOCK = 1 << 18  # Still in the processor's cache when it is hashed.


class Chunk(Frozen, frozen=True):
    store: Folder | SlowStore
    key: str
    name: str
    dtype: str
    shape: tuple[int, ...]
    checksum: str
    offset: int | None = None
    """Where it starts in its pack, if it is in one."""

    @property
    def identity(self) -> Hashable:
        """Chunks that share it are sound or damaged together. The checksum alone is not enough."""
        stored_as, count = dtype_named(self.dtype).stored_as, math.prod(self.shape)
        extent = count * np.dtype(stored_as).itemsize if stored_as else (count,)
        return self.key, self.offset, self.checksum, extent

    def bits(self) -> Array:
        stored = self.stored_type()
        if self.offset is not None:
            if not isinstance(self.store, Folder):
                self.verify()
            return np.ndarray(self.shape, stored, self._packed(self.offset, stored))
        if isinstance(self.store, Folder):
            with self._reading():
                return map_array(self.store.path / self.key, stored, self.shape)
        self.verify()
        return self.store.spool.array(self.identity, stored, self.shape)

    def verify(self) -> None:
        if self.offset is not None:
            self._checked(self.offset)
        elif isinstance(self.store, Folder):
            self.scan()
        else:
            self.store.spool.keep(self.identity, self.byte_count(), self.blocks)

    def scan(self) -> None:
        """Verify, and keep nothing for a later `bits`."""
        deque(self.blocks(), maxlen=0)

    def blocks(self) -> Iterator[bytes]:
        """The bytes in order. Raises after the last of them if they fail the checksum."""
        if self.offset is not None:
            yield self._checked(self.offset)
            return
        digest = xxh3_128()
        with self._reading():
            if left := self.byte_count():
                with self.store.open(self.key) as file:
                    while block := file.read(min(left, _BLOCK)):
                        digest.update(block)
                        left -= len(block)
                        yield block
            if left or digest.hexdigest() != self.checksum:
                raise UnsoundError("fails its checksum")

    def byte_count(self) -> int:
        return math.prod(self.shape) * self.stored_type().itemsize

    def stored_type(self) -> np.dtype[Any]:
        """The type of the bits, once the file is known to be the right size for them."""
        stored_as = dtype_named(self.dtype).stored_as
        if self.offset is not None or not (count := math.prod(self.shape)):
            return np.dtype(stored_as or "u1")
        types = [stored_as] if stored_as else [f"u{size}" for size in OPAQUE_ITEM_SIZES]
        with self._reading():
            size = self.store.size(self.key)
            for stored in map(np.dtype, types):
                if stored.itemsize * count == size:
                    return stored
        raise self._unsound(f"has {size:,} bytes, which does not fit shape {self.shape}")

    def _packed(self, offset: int, stored: np.dtype[Any]) -> bytes:
        size = math.prod(self.shape) * stored.itemsize
        try:
            pack = self.store.pack(self.key) if size else b""
        except _FAILURES as error:
            raise self._explained(error) from None
        if len(raw := pack[offset : offset + size]) < size:
            raise self._unsound("lies beyond the end of its pack")
        return raw

    def _checked(self, offset: int) -> bytes:
        raw = self._packed(offset, self.stored_type())
        if xxh3_128_hexdigest(raw) != self.checksum:
            raise self._unsound("fails its checksum")
        return raw

    def _unsound(self, problem: str) -> TracediffError:
        with self._reading():
            is_pointer = all(self.shape) and self.store.holds_lfs_pointer(self.key)
        return self._explained(UnsoundError(LFS_POINTER if is_pointer else problem))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            raise self._explained(error) from None

    def _explained(self, error: Exception) -> TracediffError:
        what = f"{self.name!r} ({self.key})"
        if isinstance(error, FileNotFoundError | NotADirectoryError | UnsoundError):
            problem = error if isinstance(error, UnsoundError) else "is missing"
            return DamagedTraceError(self.store.name, f"the data of {what} {problem}")
        return TracediffError(f"cannot read {what} from {self.store.name}: {error_text(error)}.")
