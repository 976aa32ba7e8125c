"""Runs functions in forked processes, which need not import the libraries again."""

import os
import pickle
import resource
import signal
import sys
import traceback
from collections.abc import Callable
from tempfile import TemporaryFile
from typing import TypeVar

CPU_SECONDS = 90
_WALL_SECONDS = 900
_BYTES = 6 << 30
_SIGNALLED = 128

T = TypeVar("T")


class ForkError(Exception):
    """A forked function raised, or its process was ended."""


def limit_cpu(seconds: int) -> None:
    """Ends this process once it has used so much, not counting what its children use."""
    _set_limit(resource.RLIMIT_CPU, seconds)


def start(action: Callable[[], object]) -> int:
    """The id of a limited process that does the action. It ends as an interpreter would."""
    _flush()
    if child := os.fork():
        return child
    status = 1
    try:
        limit_cpu(CPU_SECONDS)
        _set_limit(resource.RLIMIT_DATA, _BYTES)
        _set_limit(resource.RLIMIT_CORE, 0)
        action()
        status = 0
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(bool(stop.code))
    except Exception:
        traceback.print_exc()
    finally:
        try:
            _flush()
        finally:
            os._exit(status)


def status_of_fork(action: Callable[[], object]) -> int:
    """Waits for the action, which has a deadline too in case it hangs."""

    def in_time() -> None:
        signal.alarm(_WALL_SECONDS)
        action()

    _, code = os.waitpid(start(in_time), 0)
    return exit_status(code)


def value_from_fork(function: Callable[[], T]) -> T:
    with TemporaryFile() as file:

        def send() -> None:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            try:
                outcome: T | ForkError = function()
            except Exception as problem:
                outcome = ForkError(in_one_line(problem))
            pickle.dump(outcome, file)
            file.flush()

        if status := status_of_fork(send):
            raise ForkError(describe_status(status))
        file.seek(0)
        received: T | ForkError = pickle.load(file)
    if isinstance(received, ForkError):
        raise received
    return received


def exit_status(code: int) -> int:
    """What a shell makes of the code that `os.wait` gives."""
    status = os.waitstatus_to_exitcode(code)
    return status if status >= 0 else _SIGNALLED - status


def describe_status(status: int) -> str:
    if status > _SIGNALLED:
        return f"ended by a signal: {signal.strsignal(status - _SIGNALLED)}"
    return f"ended with status {status}"


def in_one_line(problem: Exception) -> str:
    prefix = "" if isinstance(problem, ForkError) else f"{type(problem).__name__}: "
    return (prefix + " ".join(str(problem).split()))[:200]


def _set_limit(kind: int, most: int) -> None:
    _, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard))


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
