"""The options that say how to compare and where to report, which `compare` and `check` share."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import click

from tracediff.cli.completion import PATH, PATH_OR_URL, STAGE
from tracediff.cli.options import options
from tracediff.cli.output import COULD_NOT_TELL, print_error, write_file
from tracediff.errors import TracediffError
from tracediff.report.formats import FORMATS

if TYPE_CHECKING:
    from tracediff.judge.noise.measured import Experiments
    from tracediff.pipeline import Source
    from tracediff.report.result import Result

_EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": COULD_NOT_TELL}

comparison_options = options(
    click.option(
        "--config", type=PATH, metavar="FILE", help="Tolerances and pairing rules, in TOML."
    ),
    click.option("--tol", multiple=True, metavar="STAGE:KEY=VALUE,...", help="Give a tolerance."),
    click.option("--stage", "stages", multiple=True, type=STAGE, help="Compare only this stage."),
    click.option(
        "--strict/--no-strict",
        default=None,
        help="Fail if any tensor of the reference has no partner. [only those named by hand]",
    ),
    click.option("--partial", is_flag=True, help="Judge only as far as the candidate goes."),
    click.option(
        "--baseline", type=PATH_OR_URL, metavar="TRACE", help="The reference at another precision."
    ),
    *(
        click.option(f"--{name}", type=PATH, metavar="FILE", help=form.help)
        for name, form in FORMATS.items()
    ),
    click.option("--tensor", metavar="NAME", help="Show one pair of tensors in full."),
    click.option("--scheduler", metavar="ADDRESS", help="Measure on this Dask cluster."),
    click.option("-v", "--verbose", is_flag=True, help="List every tensor."),
)


@dataclass(frozen=True)
class Comparison:
    config: Path | None
    tol: tuple[str, ...]
    stages: tuple[str, ...]
    strict: bool | None
    partial: bool
    baseline: str | None
    tensor: str | None
    scheduler: str | None
    verbose: bool
    files: Mapping[str, Path]
    """Where each format is to be written."""
    shown: "Experiments | None" = None
    """What the further runs of a `check` have shown."""

    @classmethod
    def take(cls, given: dict[str, Any]) -> "Comparison":
        """Takes its own options out of `given`."""
        files = {name: path for name in FORMATS if (path := given.pop(name))}
        own = {x.name: given.pop(x.name) for x in fields(cls) if x.name in given}
        return cls(**own, files=files)

    def check_files(self, traces: Iterable[str | Path]) -> None:
        from tracediff.report.destinations import check_destinations

        check_destinations(self.files, map(str, filter(None, (*traces, self.baseline))))

    def check_settings(self) -> None:
        """For a command that has long work to do before it compares."""
        from tracediff.config.settings import load_config
        from tracediff.trace.stages import Stage

        if self.config and self.config.is_fifo():
            raise TracediffError("--config is read several times, so give a file and not a pipe.")
        load_config(self.config, self.tol, self.strict)
        for stage in self.stages:
            Stage.parse(stage)

    def result(self, reference: "Source", candidates: Sequence["Source"]) -> "Result":
        from tracediff.measure.cluster import on_cluster
        from tracediff.pipeline import result_of

        settings = self.config, self.tol, self.stages, self.strict, self.baseline
        with nullcontext() if self.scheduler is None else on_cluster(self.scheduler):
            result = result_of(reference, candidates, *settings, self.shown)
        return result.with_each(is_partial=True) if self.partial else result

    def report(self, result: "Result", **on_screen: Any) -> int:
        """Returns the exit status. `on_screen` are findings that no file or log may hold."""
        from tracediff.report.content.tensor_view import tensor_summaries
        from tracediff.report.destinations import STDOUT
        from tracediff.report.formats import console, terminal

        status = _EXIT_STATUS[result.verdict]
        result = replace(result, focus=self.tensor)
        for name, path in self.files.items():
            try:
                write_file(path, resolve_name(FORMATS[name].render)(result))
            except TracediffError as error:
                print_error(error)
                status = COULD_NOT_TELL
        if on_screen and sys.stdout.isatty():
            result = result.with_each(**on_screen)
        if self.tensor is not None:
            lines = terminal.in_full(tensor_summaries(result, self.tensor))
        elif self.verbose:
            lines = terminal.everything(result)
        else:
            lines = terminal.screenful(result, console.screen())
        if STDOUT not in self.files.values():
            console.show(lines)
        return status
