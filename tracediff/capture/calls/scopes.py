"""The variables that a program is left with, be it a flat script or a `main()`.

A function's variables are gone when it returns, and with them its model and its results. So its
frame is held, but only if nothing runs after it that could have used the memory.
"""

import builtins
import dis
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from tracediff.capture.calls.describe import frames_in_command, is_users, program_frames
from tracediff.capture.objects import is_a

_MORE_WORK = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_NAME", "YIELD_VALUE")


class RunningCode(NamedTuple):
    file: str
    function: int
    """Its first line, or 0 for the script."""
    variables: Mapping[str, Any]


class Scopes:
    def __init__(self) -> None:
        self._start = next(program_frames(), None)
        """The function with the `with` block. None under the command."""
        self._start_line = self._start.f_lineno if self._start else 0
        self.start = self._start.f_code.co_filename if self._start else "", self._start_line
        """The file and line of that block."""
        self._thread = threading.get_ident()
        self._held: list[FrameType] = []
        self._is_last: dict[tuple[CodeType, int], bool] = {}

    def hold(self) -> None:
        """Those of the running functions that the recording will end with."""
        if threading.get_ident() == self._thread:
            self._held = list(self._ending())

    def clear(self) -> None:
        self._start, self._held = None, []

    def inside(self, frames: Iterable[FrameType]) -> Iterator[FrameType]:
        """The frames up to the one in which recording began, which is the last."""
        for frame in frames:
            yield frame
            if frame is self._start:
                return

    def at_the_end(self) -> list[RunningCode]:
        """Innermost first."""
        script = vars(sys.modules["__main__"])
        found: dict[tuple[str, int], Mapping[str, Any]] = {}
        for frame in (*reversed(self._held), *self.inside(program_frames())):
            code = frame.f_code
            function = 0 if code.co_name == "<module>" else code.co_firstlineno
            found.setdefault((code.co_filename, function), frame.f_locals)
        if self._start is None:
            found.setdefault((str(script.get("__file__")), 0), script)
        return [
            RunningCode(*place, {name: x for name, x in list(own.items()) if name != "_"})
            for place, own in found.items()
        ]

    def _ending(self) -> Iterator[FrameType]:
        inner = [*takewhile(lambda frame: frame is not self._start, frames_in_command())]
        if self._start and inner[-1].f_back and not self._is_in_last_call(self._start):
            return
        for frame in reversed(inner):
            if str(frame.f_globals.get("__name__")).startswith("jax."):
                return  # From here on the variables are tracers, which must not outlive it.
            if is_users(frame):
                yield frame
                if not self._is_in_last_call(frame):
                    return

    def _is_in_last_call(self, frame: FrameType) -> bool:
        if (place := (frame.f_code, frame.f_lasti)) not in self._is_last:
            self._is_last[place] = not any(_works(x, frame) for x in self._rest_of(frame))
        return self._is_last[place]

    def _rest_of(self, frame: FrameType) -> Iterator[dis.Instruction]:
        """The code that leaves a `with` block has the line on which that began."""
        first = self._start_line if frame is self._start else -1
        for instruction in dis.get_instructions(frame.f_code):
            if instruction.offset > frame.f_lasti:
                line = instruction.positions and instruction.positions.lineno
                if line and line <= first:
                    return
                yield instruction


def _works(instruction: dis.Instruction, frame: FrameType) -> bool:
    """Whether it may lead to more than printing or returning what there is."""
    if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
        value = frame.f_globals.get(name := instruction.argval)
        return not hasattr(builtins, name) and (callable(value) or is_a(value, ModuleType))
    return instruction.opname in _MORE_WORK or "BACKWARD" in instruction.opname
