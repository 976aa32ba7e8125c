"""Follows which of the user's lines run a model, to tell where a value has come from."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from tracediff.capture.calls.describe import (
    frames_in_command,
    is_users,
)
from tracediff.capture.calls.scopes import RunningCode, Scopes
from tracediff.capture.results.descent import Descent, FileFlows
from tracediff.trace.model import Outlet

Place = tuple[str, int]
"""A file and a line."""
_MOST_CALLERS = 3


@dataclass(frozen=True)
class Origin:
    """How a value left the program and, if the source shows it, how it came from a model."""

    outlet: Outlet
    file: str = ""
    descent: Descent | None = None
    is_gradient: bool = False


class Origins:
    def __init__(self, scopes: Scopes) -> None:
        self._scopes = scopes
        self._sources: dict[str, FileFlows] = {}

    def places(self, most: int | None = _MOST_CALLERS) -> tuple[Place, ...]:
        """The user's lines that are running inside the recording, innermost first."""
        own = filter(is_users, self._scopes.inside(frames_in_command()))
        return tuple((frame.f_code.co_filename, frame.f_lineno) for frame in islice(own, most))

    def notice_run(self, places: Sequence[Place]) -> None:
        for file, line in places:
            self._source(file).runs.add(line)
            self._source(file).draws.pop(line, None)  # What it drew so far was the model's input.

    def notice_draw(self, numbers: str) -> None:
        for file, line in self.places(most=1):
            self._source(file).draws[line] = numbers

    def notice_model(self, scope: RunningCode, name: str) -> None:
        self._source(scope.file).models.add((scope.function, name))

    def of_variable(self, scope: RunningCode, name: str) -> Origin:
        descent = self._source(scope.file).of_variable(scope.function, name)
        is_leftover = descent and descent.is_leftover
        return Origin(Outlet.LOOP if is_leftover else Outlet.VARIABLE, scope.file, descent)

    def of_statement(self, outlet: Outlet, places: Sequence[Place]) -> Origin:
        """A helper that prints or saves for another file shows its values only in its caller."""
        for number, (file, line) in enumerate(places):
            if number and file == places[number - 1][0]:
                continue
            if descent := self._source(file).of_statement(line, only_arguments=bool(number)):
                return Origin(outlet, file, descent)
        return Origin(outlet)

    def _source(self, file: str) -> FileFlows:
        if file not in self._sources:
            start_file, start_line = self._scopes.start
            self._sources[file] = FileFlows(file, start_line if file == start_file else 0)
        return self._sources[file]
