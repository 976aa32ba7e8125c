"""Gives every run the same standard input."""

import ctypes
import os
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_STDIN = 0
_CHUNK = 1 << 16
_POLL_SECONDS = 0.01


class SharedInput:
    """This process's standard input, from its start for each run.

    A file is rewound, and a terminal asks again. A pipe is kept in `spool` as it arrives, and never
    read to its end first, since it may have none.
    """

    def __init__(self, spool: Path) -> None:
        mode = 0
        with suppress(OSError):  # It may be closed.
            mode = os.fstat(_STDIN).st_mode
        self._start = os.lseek(_STDIN, 0, os.SEEK_CUR) if stat.S_ISREG(mode) else None
        self._is_stream = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
        self._spool = spool
        self._is_wanted = False
        self._deciding, self._reading = threading.Lock(), threading.Lock()
        spool.touch()

    @contextmanager
    def given_to(self, words: list[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
        """Start a process that reads it."""
        if self._start is not None:
            os.lseek(_STDIN, self._start, os.SEEK_SET)
        source, pipe = os.pipe() if self._is_stream else (None, None)
        with subprocess.Popen(words, stdin=source, **options) as process:
            if source is not None and pipe is not None:
                os.close(source)
                threading.Thread(target=self._feed, args=(pipe, process), daemon=True).start()
            yield process

    def _feed(self, pipe: int, process: subprocess.Popen[bytes]) -> None:
        with suppress(OSError), os.fdopen(pipe, "wb") as sink, self._spool.open("rb") as spool:
            if (given := self._wait_until_wanted(pipe, process)) is None:
                return
            spool.seek(given)
            while (chunk := spool.read(_CHUNK)) or self._read_past(spool.tell()):
                sink.write(chunk)
                sink.flush()

    def _wait_until_wanted(self, pipe: int, process: subprocess.Popen[bytes]) -> int | None:
        """How many bytes the process has been given by then. None if it ends without reading.

        An input that no program reads is left to whoever is next, such as a shell's loop.
        """
        with self._deciding:
            if self._is_wanted:
                return 0
        given = os.write(pipe, _peek())
        while given and _unread(pipe) == given and process.returncode is None:
            time.sleep(_POLL_SECONDS)
        with self._deciding:
            if process.returncode is not None:
                return None
            self._is_wanted = True
        return given

    def _read_past(self, position: int) -> bool:
        """Add to the spool, unless an earlier run's thread has. False at the input's end."""
        with self._reading, self._spool.open("ab") as spool:
            return spool.tell() > position or bool(spool.write(os.read(_STDIN, _CHUNK)))


def _peek() -> bytes:
    """What is in the pipe, where it stays. Only Linux can do that: elsewhere, nothing."""
    if sys.platform != "linux":
        return b""
    source, sink = os.pipe()
    ctypes.CDLL(None).tee(_STDIN, sink, ctypes.c_size_t(_CHUNK), 0)
    os.close(sink)
    with os.fdopen(source, "rb") as copy:
        return copy.read()


def _unread(pipe: int) -> int:
    import fcntl
    import termios

    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)
