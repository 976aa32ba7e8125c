"""Writes to the standard streams of a process that may be someone else's program, or in a pipe."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tracediff.text import printable


def warn(text: str) -> None:
    # Not `warnings`: the recorded program may have turned those into errors, or off.
    print(f"tracediff: {printable(text)}", file=sys.stderr)


@contextmanager
def until_reader_leaves() -> Iterator[None]:
    """A reader such as `head` may stop early, and that must not change the exit status."""
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
