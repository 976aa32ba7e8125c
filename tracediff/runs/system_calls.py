"""The C library's functions that Python does not wrap, and the kernel's own folders."""

import ctypes
import os
from pathlib import Path

DEVICES = tuple(map(Path, ("/dev", "/proc", "/sys")))
"""Drivers need these as they are."""


def call(name: str, *arguments: object) -> int:
    """The function's result. Raises OSError if that is negative."""
    words = (ctypes.c_long(x) if isinstance(x, int) else x for x in arguments)
    result: int = getattr(ctypes.CDLL(None, use_errno=True), name)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), name)
    return result
