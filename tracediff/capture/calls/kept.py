"""Tells which of a model's results the program took out and kept."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from tracediff.capture.calls.describe import program_frames
from tracediff.trace.model import Entry


class KeptResults:
    def __init__(self) -> None:
        self._results: list[tuple[Callable[[], Any], Entry]] = []

    def watch(self, tensor: Any, entry: Entry) -> None:
        with suppress(TypeError):  # A Python number cannot be watched.
            self._results.append((weakref.ref(tensor), entry))

    def in_variables(self) -> Iterator[Entry]:
        """Those that a variable now names. One that is still in its container was never read."""
        alive = [(tensor, entry) for ref, entry in self._results if (tensor := ref()) is not None]
        held = {id(value) for _, value in variables()} if alive else ()
        return (entry for tensor, entry in alive if id(tensor) in held)


def variables() -> list[tuple[str, Any]]:
    """Those of the program's running functions, and of its script."""
    scopes = [*(frame.f_locals for frame in program_frames()), vars(sys.modules["__main__"])]
    return [item for scope in scopes for item in list(scope.items()) if item[0] != "_"]
