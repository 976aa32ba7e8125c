"""Runs each pass of a replay in a process of its own, since a script is written to run once."""

import os
import pickle
import subprocess
from pathlib import Path

from tracediff.replay import passes
from tracediff.replay.passes import Pass
from tracediff.runs.runner import Program, Runner
from tracediff.streams import warn


class RerunError(Exception):
    """The program did not run to its end in one of the passes."""

    def __init__(self, status: int) -> None:
        super().__init__(f"it ended with status {status}")
        self.status = status


def replay(runner: Runner, program: Program, final: Pass, stdout: int | None = None) -> None:
    """The program prints to `stdout`, if given. A dry run is silent, unless it may prompt."""

    def run(one: Pass) -> None:
        if one.is_dry:
            warn("running the program to learn which tensor is which")
        (file := runner.scratch / "pass").write_bytes(pickle.dumps(one))
        output = subprocess.DEVNULL if one.is_dry and not os.isatty(0) else stdout
        if status := runner.rerun(
            program, "replay-pass", f"--pass={file}", stdout=output, is_kept=not one.is_dry
        ):
            raise RerunError(status)

    runner.prepare_reruns(program)
    passes.replay(final, run, run, runner.scratch)


def read_pass(file: Path) -> Pass:
    """In the pass's own process."""
    found: Pass = pickle.loads(file.read_bytes())
    return found
