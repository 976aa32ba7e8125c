"""Keeps a hook's fault from the program: the recording stops, and the program goes on."""

from collections.abc import Callable
from traceback import walk_tb
from types import TracebackType
from typing import Any

from tracediff.errors import TracediffError
from tracediff.streams import warn


class Guard:
    """`with guard:` is for the recorder's own code, and `call` for a hook around the program's."""

    def __init__(self, *, is_replay: bool = False) -> None:
        self.failure: Exception | None = None
        """The first error, which stopped the recording."""
        self._is_replay = is_replay

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> bool:
        return isinstance(error, Exception) and self.contains(error)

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
            try:
                results[:] = [original(*args, **kwargs)]
            except BaseException as error:
                errors.append(error)
                raise
            return results[0]

        watched.__wrapped__ = original  # type: ignore[attr-defined]
        try:
            return hook(watched, *args, **kwargs)
        except Exception as error:
            if any(error is own for own in errors) or not self.contains(error):
                raise
            failed = errors[-1] if errors else None
        finally:
            errors.clear()  # Or else their tracebacks would keep the program's tensors alive.
        if failed:
            raise failed
        return results[0] if results else original(*args, **kwargs)

    def contains(self, error: Exception) -> bool:
        """Stop the recording, unless the error is a replay's refusal: that run has no other use."""
        if self._is_replay and isinstance(error, TracediffError):
            return False
        if self.failure is None:
            self.failure = error
            detail = "" if isinstance(error, OSError | TracediffError) else f" ({error})"
            warn(f"recording has stopped, and the program goes on: {reason_for(error)}{detail}.")
        return True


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
