"""`tracediff compare`."""

import sys
from pathlib import Path

import click

from tracediff.cli.output import COULD_NOT_TELL, print_error, write_file
from tracediff.errors import TracediffError

_EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": COULD_NOT_TELL}


@click.command()
@click.argument("reference")
@click.argument("candidates", nargs=-1, required=True, metavar="CANDIDATE...")
@click.option("--config", type=Path, metavar="FILE", help="Tolerances and pairing rules, in TOML.")
@click.option("--tol", multiple=True, metavar="STAGE:KEY=VALUE,...", help="Give a tolerance.")
@click.option("--stage", "stages", multiple=True, metavar="STAGE", help="Compare only this stage.")
@click.option(
    "--strict/--no-strict",
    default=None,
    help="Fail if any tensor of the reference has no partner. [only those named by hand]",
)
@click.option("--baseline", metavar="TRACE", help="The reference at another precision.")
@click.option("--json", type=Path, metavar="FILE", help="Write JSON.")
@click.option("--markdown", type=Path, metavar="FILE", help="Write a pull-request comment.")
@click.option("-v", "--verbose", is_flag=True, help="List every tensor.")
def compare(
    reference: str,
    candidates: tuple[str, ...],
    config: Path | None,
    tol: tuple[str, ...],
    stages: tuple[str, ...],
    strict: bool | None,
    baseline: str | None,
    verbose: bool,
    **formats: Path | None,
) -> None:
    """Say whether CANDIDATE agrees with REFERENCE, and if not, where it starts to differ.

    Several candidates are also compared with each other, to find the odd one out.
    A FILE may be - for stdout.
    """
    from tracediff.pipeline import result_of
    from tracediff.report import files, layout, terminal

    paths = {name: path for name, path in formats.items() if path}
    files.check_destinations(paths, filter(None, (reference, *candidates, baseline)))
    result = result_of(reference, candidates, config, tol, stages, strict, baseline)
    status = _EXIT_STATUS[result.verdict]
    # Standard output comes last, because its reader may stop early, as `head` does.
    for name, path in sorted(paths.items(), key=lambda item: item[1] == files.STDOUT):
        try:
            write_file(path, files.rendered(name, result))
        except TracediffError as error:
            print_error(error)
            status = COULD_NOT_TELL
    if files.STDOUT not in paths.values():
        layout.show(terminal.everything(result) if verbose else terminal.screenful(result))
    sys.exit(status)
