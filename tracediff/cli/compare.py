"""`tracediff compare`."""

import sys
from contextlib import nullcontext
from pathlib import Path

import click

from tracediff.cli.completion import PATH, PATH_OR_URL, STAGE
from tracediff.cli.output import COULD_NOT_TELL, print_error, write_file
from tracediff.errors import TracediffError

_EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": COULD_NOT_TELL}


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
@click.option("--json", type=PATH, metavar="FILE", help="Write JSON.")
@click.option("--markdown", type=PATH, metavar="FILE", help="Write a pull-request comment.")
@click.option("--junit", type=PATH, metavar="FILE", help="Write JUnit XML.")
@click.option("--html", type=PATH, metavar="FILE", help="Write a page that works offline.")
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
    from tracediff.report import files, layout, terminal
    from tracediff.report.tensor_view import tensor_summaries

    paths = {name: path for name, path in formats.items() if path}
    files.check_destinations(paths, filter(None, (reference, *candidates, baseline)))
    with nullcontext() if scheduler is None else on_cluster(scheduler):
        result = result_of(reference, candidates, config, tol, stages, strict, baseline)
    status = _EXIT_STATUS[result.verdict]
    # Standard output's reader may stop early, as `head` does, and the page takes longest.
    for name in sorted(paths, key=lambda name: (paths[name] == files.STDOUT, name == "html")):
        try:
            write_file(paths[name], files.rendered(name, result, tensor))
        except TracediffError as error:
            print_error(error)
            status = COULD_NOT_TELL
    if tensor is not None:
        lines = terminal.in_full(tensor_summaries(result, tensor))
    else:
        lines = (
            terminal.everything(result) if verbose else terminal.screenful(result, layout.screen())
        )
    if files.STDOUT not in paths.values():
        layout.show(lines)
    sys.exit(status)
