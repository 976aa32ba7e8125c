"""What a report calls a line of code, and a pair of tensors, which has a name on each side."""

from pathlib import PureWindowsPath

from tracediff.align.model import Alignment
from tracediff.explain.lines import BlamedLine
from tracediff.judge.model import Divergence, Ruling
from tracediff.trace.model import Entry, Role, SourceLine


def place_of(line: BlamedLine | SourceLine) -> str:
    """The file's name and the line's number, as in `model.py:12`."""
    return f"{PureWindowsPath(line.file).name}:{line.line}"  # It takes either kind of slash.


def known_as(ruling: Ruling, alignment: Alignment) -> Entry:
    """The reference's tensor, unless its name is made up and so is nowhere in the user's code."""
    call = ruling.entry.call
    if call is not None and any(each.is_anonymous for each in alignment.reference.lineage(call)):
        return ruling.pair.candidate.entry
    return ruling.entry


def short_name(ruling: Ruling, divergence: Divergence, alignment: Alignment) -> str:
    """A tensor's name as seen from the blamed module."""
    entry = known_as(ruling, alignment)
    if divergence.calls is None:
        is_its_own = ruling is divergence.ruling or entry.role is Role.NAMED
        return entry.label if is_its_own else entry.slot or entry.stage
    module = divergence.calls[0 if entry is ruling.entry else 1].path
    if entry.role is Role.INPUT_GRADIENT:
        return (
            f"the gradient of {entry.slot if entry.slot[:1].isalpha() else f'input {entry.slot}'}"
        )
    return entry.label.removeprefix(f"{module}.").removeprefix(f"{module}:").replace(":", " ")
