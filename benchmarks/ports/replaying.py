"""Replays into a port within this process."""

from collections.abc import Callable
from pathlib import Path

from benchmarks.ports.port import Port
from tracediff.capture.api import recording
from tracediff.replay.mode import Mode
from tracediff.replay.passes import Pass, replay


def replayed(
    reference: Path,
    build: Callable[[], Port],
    path: Path,
    free_run: Path | None = None,
    **mode: bool,
) -> Path:
    """`build` makes the port anew for each run. A `free_run` saves the first dry run."""

    def perform(run: Pass) -> None:
        port = build()
        with recording(run.output, run.options(), force=True):
            port.run()

    def run_dry(run: Pass) -> None:
        if free_run and not run.dry_run:
            run.output.symlink_to(free_run.absolute())
        else:
            perform(run)

    replay(Pass(reference, path, Mode(**mode)), run_dry, perform)
    return path
