"""Tells which of a model's results the program took out and kept."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from tracediff.capture.calls.scopes import RunningCode
from tracediff.trace.model import Entry


class KeptResults:
    def __init__(self) -> None:
        self._results: list[tuple[Callable[[], Any], Entry]] = []

    def watch(self, tensor: Any, entry: Entry) -> None:
        with suppress(TypeError):  # A Python number cannot be watched.
            self._results.append((weakref.ref(tensor), entry))

    def in_variables(self, scopes: Iterable[RunningCode]) -> Iterator[Entry]:
        """Those that a variable now names. One that is still in its container was never read."""
        held = {id(value) for scope in scopes for value in scope.variables.values()}
        alive = ((tensor, entry) for ref, entry in self._results if (tensor := ref()) is not None)
        return (entry for tensor, entry in alive if id(tensor) in held)
