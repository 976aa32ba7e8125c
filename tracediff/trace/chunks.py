"""An entry's bits in a store, checked against its shape and its checksum."""

import math
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_128

from tracediff.errors import DamagedTraceError, TracediffError
from tracediff.trace.dtypes import OPAQUE_ITEM_SIZES, Array, dtype_named
from tracediff.trace.mapped import map_array
from tracediff.trace.stores.folder import Folder
from tracediff.trace.stores.store import (
    LFS_POINTER,
    SlowStore,
    UnreachableError,
    UnsoundError,
    reason_for,
)

_BLOCK = 1 << 18  # Still in the processor's cache when it is hashed.


@dataclass(frozen=True, slots=True)
class Chunk:
    store: Folder | SlowStore
    key: str
    name: str
    dtype: str
    shape: tuple[int, ...]
    checksum: str

    @property
    def identity(self) -> Hashable:
        """Chunks that share it are sound or damaged together. The checksum alone is not enough."""
        stored_as, count = dtype_named(self.dtype).stored_as, math.prod(self.shape)
        extent = count * np.dtype(stored_as).itemsize if stored_as else (count,)
        return self.key, self.checksum, extent

    def bits(self) -> Array:
        stored = self.stored_type()
        if isinstance(self.store, Folder):
            with self._reading():
                return map_array(self.store.path / self.key, stored, self.shape)
        self.verify()
        return self.store.spool.array(self.identity, stored, self.shape)

    def verify(self) -> None:
        if isinstance(self.store, Folder):
            self.scan()
        else:
            self.store.spool.keep(self.identity, self.byte_count(), self.blocks)

    def scan(self) -> None:
        """Verify, and keep nothing for a later `bits`."""
        deque(self.blocks(), maxlen=0)

    def blocks(self) -> Iterator[bytes]:
        """The bytes in order. Raises after the last of them if they fail the checksum."""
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
        count = math.prod(self.shape)
        stored_as = dtype_named(self.dtype).stored_as
        if not count:
            return np.dtype(stored_as or "u1")
        types = [stored_as] if stored_as else [f"u{size}" for size in OPAQUE_ITEM_SIZES]
        with self._reading():
            size = self.store.size(self.key)
            for stored in map(np.dtype, types):
                if stored.itemsize * count == size:
                    return stored
            if self.store.holds_lfs_pointer(self.key):
                raise UnsoundError(LFS_POINTER)
            raise UnsoundError(f"has {size:,} bytes, which does not fit shape {self.shape}")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotADirectoryError, UnsoundError) as error:
            problem = error if isinstance(error, UnsoundError) else "is missing"
            raise DamagedTraceError(
                self.store.name, f"the data of {self.name!r} ({self.key}) {problem}"
            ) from None
        except (OSError, UnreachableError) as error:
            raise TracediffError(
                f"cannot read {self.name!r} ({self.key}) from {self.store.name}: "
                f"{reason_for(error)}."
            ) from None
