"""Runs tracediff's own commands in forks of this process, in place of new interpreters."""

import gc
import os
import pkgutil
import subprocess
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import tracediff
from benchmarks.zoo.forking import status_of_fork
from tracediff import cli
from tracediff.runs.runner import STDERR, Program, Runner

_STDIN, _STDOUT = 0, 1
_PRELOADED = ("check", "explain", "replay", "report", "runs")
"""The packages of tracediff that only some commands import."""


def run_command(words: Sequence[object], stdout: Path, stderr: Path) -> int:
    """The exit status of `tracediff WORDS`, with its output in those files."""

    def command() -> None:
        with stdout.open("w") as report, stderr.open("w") as log, Path(os.devnull).open() as empty:
            os.dup2(empty.fileno(), _STDIN)
            os.dup2(report.fileno(), _STDOUT)
            os.dup2(log.fileno(), STDERR)
        _invoke(words)

    return status_of_fork(command)


def fork_programs() -> None:
    """Makes every `Runner` fork too. The sides write no files, so they need no sandbox."""
    Runner.run = _run  # type: ignore[method-assign]
    Runner.rerun = _rerun  # type: ignore[method-assign]
    Runner.prepare_reruns = _prepare_nothing  # type: ignore[method-assign]


def warm_up() -> None:
    """Imports, once for all forks, what PyTorch and tracediff import only at their first use."""
    for name in _PRELOADED:
        package = import_module(f"tracediff.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            import_module(module.name)
    import_module("ml_dtypes")
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    with TemporaryDirectory() as scratch:
        trace = Path(scratch, "trace")
        with tracediff.record(trace):
            model(torch.ones(2, 2)).sum().backward()
            optimizer.step()
        str(tracediff.compare(trace, trace))


def freeze_objects() -> None:
    """A fork that collected the libraries' objects would copy nearly every page of memory."""
    gc.freeze()


def _invoke(words: Sequence[object]) -> None:
    cli.main([str(word) for word in words], prog_name="tracediff")


def _run(self: Runner, program: Program, *subcommand: object, **_: object) -> int:
    return _rerun(self, program, *subcommand, stdout=STDERR)


def _rerun(
    self: Runner, program: Program, *subcommand: object, stdout: int | None = None, **_: object
) -> int:
    def command() -> None:
        os.environ.update(program.command.variables)
        if stdout == subprocess.DEVNULL:
            os.dup2(os.open(os.devnull, os.O_WRONLY), _STDOUT)
        elif stdout is not None:
            os.dup2(stdout, _STDOUT)
        _invoke([*subcommand, *program.command.words])

    return status_of_fork(command)


def _prepare_nothing(self: Runner, *arguments: object, **_: object) -> None:
    """Stands in for the search for a sandbox, which starts an interpreter."""
