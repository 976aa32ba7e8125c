"""Keeps a hook's fault from the program: the recording stops, and the program goes on."""

import threading
from collections.abc import Callable
from traceback import walk_tb
from types import TracebackType
from typing import Any

from tracediff.errors import TracediffError
from tracediff.streams import warn


class _Thread(threading.local):
    depth = 0
    """How many hooks have begun since the program's own code last ran. 0 while that runs."""
    interruption: Exception | None = None
    """What a signal handler raised during a hook."""


class Guard:
    """`with guard:` is for the recorder's own code, and `call` for a hook around the program's."""

    def __init__(self, *, is_replay: bool = False) -> None:
        self.failure: Exception | None = None
        """The first error, which stopped the recording."""
        self._is_replay = is_replay
        self._thread = _Thread()

    def __enter__(self) -> None:
        self._thread.depth += 1

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> bool:
        try:
            return isinstance(error, Exception) and self.contains(error)
        finally:
            self._return_to(self._thread.depth - 1)

    def run_signal_handler(self, handler: Callable[..., object], *args: Any) -> None:
        """If it interrupts a hook, its error waits until the program runs again.

        That keeps the trace whole, and the error from being taken for the hook's.
        """
        try:
            handler(*args)
        except Exception as error:
            if not self._thread.depth:
                raise
            self._thread.interruption = error

    def around(self, listener: Callable[..., object]) -> Callable[..., None]:
        """For a hook that a framework calls, and whose result it does not need."""

        def guarded(*args: Any, **kwargs: Any) -> None:
            with self:
                listener(*args, **kwargs)

        return guarded

    def call(
        self, hook: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """`hook(original, *args, **kwargs)` or, if the hook fails, what `original` gives alone.

        `original` is never run twice, and its own errors reach the program as they are.
        """
        results: list[Any] = []
        errors: list[BaseException] = []

        def watched(*args: Any, **kwargs: Any) -> Any:
            depth = self._thread.depth
            try:
                self._return_to(0)
                results[:] = [original(*args, **kwargs)]
                self._thread.depth = depth
            except BaseException as error:
                self._thread.depth = depth
                errors.append(error)
                raise
            return results[0]

        watched.__wrapped__ = original  # type: ignore[attr-defined]
        outer = self._thread.depth
        self._thread.depth = outer + 1
        try:
            return hook(watched, *args, **kwargs)
        except Exception as error:
            if any(error is own for own in errors) or not self.contains(error):
                raise
            failed = errors[-1] if errors else None
        finally:
            errors.clear()  # Or else their tracebacks would keep the program's tensors alive.
            self._return_to(outer)
        if failed:
            raise failed
        return results[0] if results else original(*args, **kwargs)

    def contains(self, error: Exception) -> bool:
        """Stop the recording, unless the error is a signal handler's, or a replay's refusal.

        A replay that has been refused has no other use.
        """
        codes = (frame.f_code for frame, _ in walk_tb(error.__traceback__))
        is_refusal = self._is_replay and isinstance(error, TracediffError)
        if is_refusal or Guard.run_signal_handler.__code__ in codes:
            return False
        if self.failure is None:
            self.failure = error
            detail = "" if isinstance(error, OSError | TracediffError) else f" ({error})"
            warn(f"recording has stopped, and the program goes on: {reason_for(error)}{detail}.")
        return True

    def _return_to(self, depth: int) -> None:
        thread = self._thread
        thread.depth = depth
        if not depth and (error := thread.interruption):
            thread.interruption = None
            raise error


def reason_for(failure: Exception) -> str:
    """It goes into the trace, so it leaves out a stranger's message, which may hold any text."""
    if isinstance(failure, OSError) and failure.strerror:
        return failure.strerror
    if isinstance(failure, TracediffError):
        return str(failure).rstrip(".")
    places = [f"{f.f_globals.get('__name__')}:{line}" for f, line in walk_tb(failure.__traceback__)]
    where = next(
        (f" at {place}" for place in reversed(places) if place.startswith("tracediff")), ""
    )
    return f"a hook of tracediff's raised {type(failure).__name__}{where}"
