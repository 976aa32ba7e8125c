"""Runs the experiments of `record --noise` and `check` on functions, within this process.

That saves importing the frameworks for each run. The functions write no files, so need no sandbox.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from tracediff.capture.api import recording
from tracediff.capture.options import Options
from tracediff.check.checking import Checker
from tracediff.pipeline import result_of
from tracediff.replay.noise import add_noise
from tracediff.replay.processes import read_pass
from tracediff.report.findings import Findings
from tracediff.runs.command import Command
from tracediff.runs.runner import Program, Runner


@dataclass(eq=False)
class _Function(Program):
    """A program that is a function of this process."""

    run: Callable[[], object] = object


class _FunctionRunner(Runner):
    """Does what the commands `record` and `replay-pass` would do in a process of their own."""

    def run(self, program: Program, *subcommand: object, stdout: int | None = None) -> int:
        return _recorded(program, _path_in(subcommand), Options())

    def rerun(
        self, program: Program, *subcommand: object, stdout: int | None, is_kept: bool = False
    ) -> int:
        one = read_pass(_path_in(subcommand))
        return _recorded(program, one.output, one.options())

    def prepare_reruns(self, program: Program) -> None:
        pass


def _path_in(subcommand: tuple[object, ...]) -> Path:
    """The value of its first option."""
    return Path(str(subcommand[1]).partition("=")[2])


def _recorded(program: Program, path: Path, options: Options) -> int:
    assert isinstance(program, _Function)
    with recording(path, options, force=True):
        program.run()
    return 0


def _program(function: Callable[[], object]) -> Program:
    return _Function(Command([]), run=function)


def with_noise(trace: Path, function: Callable[[], object]) -> Path:
    """Adds its noise to the trace that `function` made."""
    with TemporaryDirectory() as folder:
        runner = _FunctionRunner(Path(folder), Path(folder), sandboxes=False)
        add_noise(runner, _program(function), trace, Options())
    return trace


def checked(
    reference: Callable[[], object], candidate: Callable[[], object], folder: Path
) -> Findings:
    """What `check` finds. Its traces go in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    return Checker(
        _FunctionRunner(folder, folder, sandboxes=False),
        _program(reference),
        _program(candidate),
        folder,
        recorded=Options(),
        record_options=(),
        config=None,
        compare=lambda a, b, **changes: result_of(a, [b], **changes).worst,
        reruns=True,
        isolates=True,
    ).findings()
