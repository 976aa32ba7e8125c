"""The one way in which a command runs a user's program: plainly, or again as an experiment."""

import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import NoReturn

from tracediff.errors import TracediffError
from tracediff.runs import overlay, working_copy
from tracediff.runs.command import Command
from tracediff.runs.listing import Listing, listing_of, made_since
from tracediff.runs.sandbox import WAYS, Sandbox, Way
from tracediff.runs.stdin import SharedInput
from tracediff.scratch import scratch_folder
from tracediff.streams import warn

STDERR = 2
_SIGNALLED = 128


@dataclass(eq=False)
class Program:
    """A command, and what the working folder held before its plain run, if it has had one."""

    command: Command
    found: Listing | None = None


class Runner:
    """Runs programs with the same standard input. A rerun changes none of the user's files."""

    def __init__(self, scratch: Path, traces: Path, *, sandboxes: bool) -> None:
        self.scratch = scratch
        """For traces that nobody keeps. A rerun really writes only here and in `traces`."""
        self.traces = traces
        """For the traces that are to be kept, on the disk that they will stay on."""
        self._sandboxes = sandboxes
        self._input = SharedInput(scratch / "input")
        self._earlier: Sandbox | None = None

    @classmethod
    @contextmanager
    def beside(cls, folder: Path, *, sandboxes: bool) -> Iterator["Runner"]:
        """A runner whose traces are to be moved into `folder`."""
        before = signal.signal(signal.SIGTERM, _stop)
        try:
            with scratch_folder() as scratch, scratch_folder(folder) as traces:
                yield cls(scratch, traces, sandboxes=sandboxes)
        finally:
            signal.signal(signal.SIGTERM, before)

    def run(self, program: Program, *subcommand: object, stdout: int | None = STDERR) -> int:
        """The exit status of a plain run. By default it leaves stdout to a report."""
        program.found = listing_of(Path.cwd(), left_out={self.traces.parent, self.scratch})
        return self._wait_for(program.command.under(*subcommand), program.command, stdout)

    def rerun(
        self, program: Program, *subcommand: object, stdout: int | None, is_kept: bool = False
    ) -> int:
        """The exit status of a run whose writes go to scratch space, where it can read them back.

        It does not find the files that the plain run made, so it does not resume from them.
        If it `is_kept`, later reruns find what it wrote, as a candidate finds the reference's.
        """
        command = program.command
        if (way := self._way_for(program)) is None:
            return self._wait_for(command.under(*subcommand), command, stdout)
        own = self.scratch, self.traces
        made = (x for x in made_since(program.found or {}) if not any(map(x.is_relative_to, own)))
        hidden = [path.relative_to(Path.cwd()) for path in made]
        with scratch_folder() as folder:
            sandbox = Sandbox(way, folder, own, hidden)
            if self._earlier:
                sandbox.start_from(self._earlier)
            if way is working_copy.enter:
                words = [working_copy.in_copy(word, sandbox.files) for word in command.words]
                command = replace(command, words=words)
            status = self._wait_for(sandbox.around(command.under(*subcommand)), command, stdout)
            if is_kept:
                self._earlier = Sandbox(way, Path(mkdtemp(dir=self.scratch)))
                sandbox.files.rename(self._earlier.files)
        return status

    def prepare_reruns(self, program: Program) -> None:
        """Say now what a rerun cannot hold back, or raise if there can be none."""
        self._way_for(program)

    def _way_for(self, program: Program) -> Way | None:
        return self._way if program.command.is_users_code else None

    @cached_property
    def _way(self) -> Way | None:
        """Chosen before the first rerun, when the user is also told what it cannot hold back."""
        if not self._sandboxes:
            warn("the program runs again, with all its side effects")
            return None
        way = next(filter(is_allowed, WAYS), None)
        if way is None:
            raise TracediffError(
                "this system cannot keep a rerun from changing your files. "
                "Add --no-sandbox to run the program again all the same."
            )
        where = "" if way is overlay.enter else " It can write only inside the working folder."
        warn(
            "the program runs again, and the files that it writes are thrown away."
            f"{where} Anything else that it does, such as a network call, happens again"
        )
        return way

    def _wait_for(self, words: Sequence[str], command: Command, stdout: int | None) -> int:
        environment = {**os.environ, **command.variables}
        with self._input.given_to(list(words), env=environment, stdout=stdout) as process:
            try:
                status = process.wait()
            except (KeyboardInterrupt, SystemExit) as stop:
                _let_end(process, stop)
                raise
        return status if status >= 0 else _SIGNALLED - status


def is_allowed(way: Way) -> bool:
    """Whether this system lets a process be confined that way."""
    with scratch_folder() as folder:
        sandbox = Sandbox(way, folder)
        (sandbox.files / Path.cwd().relative_to(Path.cwd().anchor)).mkdir(parents=True)  # No copy.
        trial = subprocess.run(sandbox.around([]), stdin=subprocess.DEVNULL, capture_output=True)
    return trial.returncode == 0


def _let_end(process: subprocess.Popen[bytes], stop: BaseException) -> None:
    """The program may be saving its work, so only a second signal kills it.

    A terminal sends Ctrl-C to the program too, but SIGTERM must be passed on.
    """
    try:
        if isinstance(stop, SystemExit):
            process.terminate()
        process.wait()
    finally:
        process.kill()


def _stop(number: int, _: object) -> NoReturn:
    """Ends the running program too, and clears the scratch folders away."""
    raise SystemExit(_SIGNALLED + number)
