"""Tells a running writer from one that died, whose lock the system has freed."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform == "win32":
    # Windows itself refuses to move or remove a file that is open.

    def hold_lock(file: BinaryIO) -> None: ...

    def release_lock(file: BinaryIO) -> None: ...

    def is_locked(path: Path) -> bool:
        return False

    def is_abandoned(path: Path) -> bool:
        return True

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
        return isinstance(_refusal_to_lock(path), BlockingIOError)

    def is_abandoned(path: Path) -> bool:
        """Whether its writer is known to be gone, which a file system with no locks cannot tell."""
        return _refusal_to_lock(path) is None

    def _refusal_to_lock(path: Path) -> OSError | None:
        with path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError as error:
                return error
        return None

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
