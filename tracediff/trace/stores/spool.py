"""Keeps fetched and inflated chunks in one unlinked temporary file, so that memory is bounded."""

import weakref
from collections.abc import Callable, Hashable, Iterable
from mmap import ALLOCATIONGRANULARITY
from tempfile import TemporaryFile, gettempdir
from threading import Lock
from typing import IO, Any

import numpy as np

from tracediff.errors import TracediffError
from tracediff.trace.dtypes import Array
from tracediff.trace.mapped import SMALLEST_MAPPING, map_part

_ALIGNMENT = 64


class Spool:
    def __init__(self) -> None:
        self._lock = Lock()
        self._filling: dict[Hashable, Lock] = {}
        self._offsets: dict[Hashable, int] = {}
        self._end = 0
        self._file: IO[bytes] | None = None

    def keep(self, key: Hashable, size: int, blocks: Callable[[], Iterable[bytes]]) -> None:
        """Store the `size` bytes that `blocks` yields, unless that has been done."""
        with self._filling.setdefault(key, Lock()):
            if key not in self._offsets:
                start = position = self._reserve(size)
                for block in blocks():
                    self._write(position, block)
                    position += len(block)
                self._offsets[key] = start

    def array(self, key: Hashable, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        with self._lock:
            return map_part(self._opened(), dtype, shape, self._offsets[key])

    def _reserve(self, size: int) -> int:
        alignment = _ALIGNMENT if size < SMALLEST_MAPPING else ALLOCATIONGRANULARITY
        with self._lock:
            start = self._end + -self._end % alignment
            self._end = start + size
        return start

    def _write(self, position: int, block: bytes) -> None:
        try:
            with self._lock:
                file, rest = self._opened(), memoryview(block)
                file.seek(position)
                while rest:
                    rest = rest[file.write(rest) :]
        except OSError as error:
            raise TracediffError(
                f"cannot unpack tensors into {gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with room for the trace."
            ) from None

    def _opened(self) -> IO[bytes]:
        if self._file is None:
            self._file = TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        return self._file
