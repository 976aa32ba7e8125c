"""Tells a running recording from one that died, whose lock the system has freed."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform == "win32":
    # Windows itself refuses to move a folder while a file in it is open.

    def hold_lock(file: BinaryIO) -> None: ...

    def release_lock(file: BinaryIO) -> None: ...

    def is_locked(path: Path) -> bool:
        return False

    @contextmanager
    def alone_in(folder: Path) -> Iterator[None]:
        yield

else:
    import fcntl

    def hold_lock(file: BinaryIO) -> None:
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(file, fcntl.LOCK_EX)

    def release_lock(file: BinaryIO) -> None:
        # Closing is not enough: a forked data loader shares the lock, and may live on.
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)

    def is_locked(path: Path) -> bool:
        with path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError as error:
                return isinstance(error, BlockingIOError)
        return False

    @contextmanager
    def alone_in(folder: Path) -> Iterator[None]:
        """Wait until no other process is in such a block for this folder."""
        with ExitStack() as held:
            with suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                held.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            yield
