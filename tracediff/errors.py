"""The errors that bad input raises. Each message names the cause and the way out."""

from collections.abc import Iterable
from difflib import get_close_matches


class TracediffError(Exception):
    """Base of every error that tracediff raises for bad input or misuse."""


class DamagedTraceError(TracediffError):
    """A trace's files no longer hold what was recorded."""

    def __init__(self, trace: object, problem: str) -> None:
        super().__init__(trace, problem)

    def __str__(self) -> str:
        trace, problem = self.args
        return f"the trace {trace} is damaged: {problem}. Copy or record it again."


def unknown(kind: str, given: object, choices: Iterable[str]) -> TracediffError:
    """The error for a misspelt name, with the nearest valid one."""
    valid = list(choices)
    spellings = {name.lower(): name for name in valid}
    nearest = [spellings[name] for name in get_close_matches(str(given).lower(), spellings, n=1)]
    way_out = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(valid)}."
    return TracediffError(f"unknown {kind} {given!r}. {way_out}")


def install_command(*extras: str) -> str:
    """It works wherever tracediff came from: pip reads the extras of the installed copy."""
    return f"pip install 'tracediff-ml[{','.join(extras)}]'"
