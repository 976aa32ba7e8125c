"""`tracediff compare`."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

import click

from tracediff.cli.completion import PATH, PATH_OR_URL, STAGE
from tracediff.cli.output import COULD_NOT_TELL, print_error, write_file
from tracediff.errors import TracediffError
from tracediff.report.formats import FORMATS

_EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": COULD_NOT_TELL}


def _format_options(command: Callable[..., None]) -> Callable[..., None]:
    for name, form in reversed(FORMATS.items()):
        command = click.option(f"--{name}", type=PATH, metavar="FILE", help=form.help)(command)
    return command


@click.command()
@click.argument("reference", type=PATH_OR_URL)
@click.argument("candidates", type=PATH_OR_URL, nargs=-1, required=True, metavar="CANDIDATE...")
@click.option("--config", type=PATH, metavar="FILE", help="Tolerances and pairing rules, in TOML.")
@click.option("--tol", multiple=True, metavar="STAGE:KEY=VALUE,...", help="Give a tolerance.")
@click.option("--stage", "stages", multiple=True, type=STAGE, help="Compare only this stage.")
@click.option(
    "--strict/--no-strict",
    default=None,
    help="Fail if any tensor of the reference has no partner. [only those named by hand]",
)
@click.option(
    "--baseline", type=PATH_OR_URL, metavar="TRACE", help="The reference at another precision."
)
@_format_options
@click.option("--tensor", metavar="NAME", help="Show one pair of tensors in full.")
@click.option("--scheduler", metavar="ADDRESS", help="Measure on this Dask cluster.")
@click.option("-v", "--verbose", is_flag=True, help="List every tensor.")
def compare(
    reference: str,
    candidates: tuple[str, ...],
    config: Path | None,
    tol: tuple[str, ...],
    stages: tuple[str, ...],
    strict: bool | None,
    baseline: str | None,
    tensor: str | None,
    scheduler: str | None,
    verbose: bool,
    **formats: Path | None,
) -> None:
    """Say whether CANDIDATE agrees with REFERENCE, and if not, where it starts to differ.

    Several candidates are also compared with each other, to find the odd one out.
    A FILE may be - for stdout.
    """
    from tracediff.measure.cluster import on_cluster
    from tracediff.pipeline import result_of
    from tracediff.report import destinations
    from tracediff.report.content.tensor_view import tensor_summaries
    from tracediff.report.formats import console, terminal

    paths = {name: path for name, path in formats.items() if path}
    destinations.check_destinations(paths, filter(None, (reference, *candidates, baseline)))
    with nullcontext() if scheduler is None else on_cluster(scheduler):
        result = result_of(reference, candidates, config, tol, stages, strict, baseline)
    status = _EXIT_STATUS[result.verdict]
    result = replace(result, focus=tensor)
    for name in filter(paths.__contains__, FORMATS):
        try:
            write_file(paths[name], resolve_name(FORMATS[name].render)(result))
        except TracediffError as error:
            print_error(error)
            status = COULD_NOT_TELL
    if tensor is not None:
        lines = terminal.in_full(tensor_summaries(result, tensor))
    else:
        lines = (
            terminal.everything(result) if verbose else terminal.screenful(result, console.screen())
        )
    if destinations.STDOUT not in paths.values():
        console.show(lines)
    sys.exit(status)
