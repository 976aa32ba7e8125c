"""Runs each pass of a replay in a process of its own, since a script is written to run once."""

import os
import pickle
import subprocess
from functools import partial
from pathlib import Path

from tracediff.replay import passes
from tracediff.replay.passes import Pass
from tracediff.runs.runner import STDERR, Program, Runner
from tracediff.streams import warn


class RerunError(Exception):
    """The program did not run to its end in one of the passes."""

    def __init__(self, status: int) -> None:
        super().__init__(f"it ended with status {status}")
        self.status = status


def replay(runner: Runner, program: Program, final: Pass, stdout: int | None = None) -> None:
    """The program prints to `stdout`, if given."""

    def run_dry(one: Pass) -> None:
        warn("running the program to learn which tensor is which")
        run_silently(runner, program, one)

    runner.prepare_reruns(program)
    perform = partial(_run, runner, program, stdout=stdout, is_kept=True)
    passes.replay(final, run_dry, perform, runner.scratch)


def run_silently(runner: Runner, program: Program, one: Pass) -> None:
    """Its output is dropped, unless it may be prompting at a terminal."""
    _run(runner, program, one, stdout=STDERR if os.isatty(0) else subprocess.DEVNULL, is_kept=False)


def _run(runner: Runner, program: Program, one: Pass, *, stdout: int | None, is_kept: bool) -> None:
    (file := runner.scratch / "pass").write_bytes(pickle.dumps(one))
    subcommand = "replay-pass", f"--pass={file}"
    if status := runner.rerun(program, *subcommand, stdout=stdout, is_kept=is_kept):
        raise RerunError(status)


def read_pass(file: Path) -> Pass:
    """In the pass's own process."""
    found: Pass = pickle.loads(file.read_bytes())
    return found
