"""The C library's functions that Python does not wrap."""

import ctypes
import os


def call(name: str, *arguments: object) -> int:
    """The function's result. Raises OSError if that is negative."""
    words = (ctypes.c_long(x) if isinstance(x, int) else x for x in arguments)
    result: int = getattr(ctypes.CDLL(None, use_errno=True), name)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), name)
    return result
