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

    replay(Pass(reference, path, Mode(**mode), dry_run=free_run), perform, perform)
    return path
